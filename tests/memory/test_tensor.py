"""A stored tensor in eager code."""

import copy
import io
import random

import pytest
import torch
from safetensors.torch import save_file

from lastuse.checkpoints.reading import read_checkpoint
from lastuse.memory import access, recipes
from lastuse.memory.tensor import StoredTensor


@pytest.fixture
def pairs(tmp_path):
    values = {name: torch.randn(4, 6, 8).bfloat16() for name in "abc"}
    save_file(values, tmp_path / "file")
    stored = read_checkpoint(tmp_path / "file")
    return [(stored[name], values[name]) for name in values]


def rearrangement(chance, shape):
    dim, order = chance.randrange(len(shape)), chance.sample(range(len(shape)), len(shape))
    start = chance.randrange(shape[dim])
    return chance.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.narrow(dim, start, shape[dim] - start),
            lambda x: x.transpose(0, dim)[::2],
            lambda x: x.contiguous(),
            lambda x: x.float(),
            lambda x: x.reshape(shape[0], -1),
            lambda x: torch.cat([x, x.narrow(dim, start, 1)], dim),
            lambda x: torch.stack([x, x.clone()], dim) if len(shape) < 4 else x.select(dim, start),
        ]
    )


@pytest.mark.parametrize("seed", range(40))
def test_rearranging_reads_nothing_and_gives_the_same_elements(pairs, seed, monkeypatch):
    monkeypatch.setattr(recipes, "WINDOW_BYTES", 64)
    chance, dim = random.Random(seed), seed % 3
    stored, plain = (torch.cat(side, dim) for side in zip(*pairs, strict=True))
    for _ in range(4):
        change = rearrangement(chance, plain.shape)
        stored, plain = change(stored), change(plain)
    assert type(stored) is StoredTensor and not stored.is_loaded
    assert torch.equal(stored.read(), plain)
    assert torch.equal(access.fetch(stored, torch.bfloat16), plain.bfloat16())
    rows = torch.tensor([[0, -1], [len(plain) - 1, 0]])
    assert torch.equal(access.read_rows(stored, rows, plain.dtype, True), plain[rows])


def test_a_cast_that_rounds_is_not_forgotten(tmp_path):
    save_file({"x": (x := torch.randn(64))}, tmp_path / "file")
    assert torch.equal(read_checkpoint(tmp_path / "file")["x"].half().float(), x.half().float())


def holding(tensor):
    plain = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    plain.data = tensor
    return plain


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(1),
        lambda x: x[1].zero_(),
        lambda x: x.data.mul_(2),
        lambda x: x.numpy().fill(3),
        lambda x: torch.add(x, 1, out=x),
        lambda x: torch._foreach_neg_([x]),
        lambda x: setattr(x, "data", torch.ones(2)),
        lambda x: x.set_(torch.ones(2)),
        lambda x: x.resize_(2),
        torch.inference_mode()(lambda x: x[1].T.zero_()),
        lambda x: holding(x[1:]).add_(1),
    ],
)
def test_a_write_is_kept_and_never_reaches_the_file(pairs, write, tmp_path):
    before = (tmp_path / "file").read_bytes()
    stored, plain = (item.float() for item in pairs[0])
    views = stored[1], plain[1]
    write(stored), write(plain)
    assert torch.equal(stored, plain) and torch.equal(*views)
    assert (tmp_path / "file").read_bytes() == before


def test_a_copy_is_apart_and_a_saved_one_is_ordinary(pairs):
    stored, plain = pairs[0]
    copy.deepcopy(stored).zero_()
    torch.save(stored, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert type(loaded) is torch.Tensor and torch.equal(loaded, plain)


def test_an_element_is_formatted_as_a_number(pairs):
    assert len({f"{item[1, 2, 3]:.3f}" for item in pairs[0]}) == 1


def test_an_index_out_of_range_is_an_error(pairs):
    with pytest.raises(IndexError, match="out of range"):
        access.read_rows(pairs[0][0], torch.tensor([-1]), torch.float32, False)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_large_copy_reads_its_file_in_pieces(tmp_path, monkeypatch, is_stored):
    values = {name: torch.randn(1500, 1000) for name in "ab"}
    save_file(values, tmp_path / "file")
    stored, read, counts = read_checkpoint(tmp_path / "file"), recipes.Recipe.read, []
    target = torch.nn.Parameter(stored["a"] if is_stored else values["a"].double())
    target.data_ptr()
    monkeypatch.setattr(
        recipes.Recipe, "read", lambda self, view, dtype: counts.append(view.numel) or read(self, view, dtype)
    )
    version = target._version
    with torch.no_grad():
        assert target.copy_(stored["b"]) is target
    assert len(counts) == 3 and sum(counts) == 1500 * 1000
    assert torch.equal(target.float(), values["b"]) and target._version > version
