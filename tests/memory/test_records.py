"""Records with an encoding, and the three kinds of store."""

import pytest
import torch
from memory_support import on_linux
from torch import nn

import lastuse
from lastuse.memory import scratch
from lastuse.memory.encodings import Encoding
from lastuse.memory.files import File
from lastuse.memory.host import HostMemory
from lastuse.memory.mappings import bytes_of
from lastuse.memory.records import Record
from lastuse.memory.scratch_files import ScratchFile
from lastuse.memory.tensor import stored_at

pytestmark = on_linux


def decode(blocks):
    """A scale in sixty-fourths, and then seven signed bytes."""
    return blocks[:, :1].float() / 64 * blocks[:, 1:].view(torch.int8)


SCALED = Encoding(torch.float32, block_elements=7, block_bytes=8, decode=decode)
BLOCKS = torch.randint(256, (48 * 700 // 7, 8), dtype=torch.uint8)
ELEMENTS = decode(BLOCKS).flatten()


def checkpoint(folder):
    (folder / "file").write_bytes(b"abc" + bytes(bytes_of(BLOCKS)))
    return File.open(folder / "file")


@pytest.fixture(params=["checkpoint", "scratch file", "host"])
def store(request, tmp_path):
    """It has the blocks from its fourth byte on."""
    if request.param == "checkpoint":
        return checkpoint(tmp_path)
    made = (
        ScratchFile.create(1)
        if request.param == "scratch file"
        else HostMemory(torch.zeros(1, dtype=torch.uint8))
    )
    made.grow(3 + BLOCKS.numel())
    made.write(3, bytes_of(BLOCKS))
    return made


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize(
    ("start", "count"), [(0, len(ELEMENTS)), (5, 1), (6, 9), (7, 7), (len(ELEMENTS) - 3, 3)]
)
def test_any_elements_of_an_encoded_record_are_read_from_any_store(store, is_pinned, start, count):
    record = Record(store, 3, SCALED, len(ELEMENTS))
    if is_pinned:
        record.pin()
    assert record.nbytes == BLOCKS.numel()
    assert torch.equal(record.window(start, count), ELEMENTS[start : start + count])


def test_a_checkpoint_is_never_written(tmp_path):
    file = checkpoint(tmp_path)
    for change in (lambda: file.write(0, memoryview(b"x")), lambda: file.grow(1 << 20)):
        with pytest.raises(lastuse.UsageError, match="never writes"):
            change()
    assert file.read(0, 3) == b"abc"


@pytest.mark.parametrize("rows", [1, 40])
@torch.no_grad()
def test_a_model_runs_from_an_encoded_weight_which_stays_encoded(tmp_path, rows):
    model, x = nn.Linear(700, 48, bias=False).eval(), torch.randn(rows, 700)
    weight = stored_at(checkpoint(tmp_path), 3, model.weight, SCALED)
    model.weight = nn.Parameter(weight, requires_grad=False)
    expected = x @ ELEMENTS.view(48, 700).T
    for call in (model, lastuse.compile(model, memory="auto")):
        torch.testing.assert_close(call(x), expected, rtol=1e-4, atol=1e-2)
    assert not model.weight.is_loaded


def test_a_scratch_file_is_closed_with_its_tensor():
    tensor = scratch.allocate(1 << 20, torch.uint8)
    path = f"/proc/self/fd/{scratch.recipe_of(tensor).records[0].store.descriptor}"
    open(path).close()
    del tensor
    with pytest.raises(FileNotFoundError):
        open(path).close()
