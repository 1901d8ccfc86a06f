import errno
import os
import random
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import lastuse
from lastuse.errors import UsageError
from lastuse.saved import container

X = torch.linspace(-1, 1, 32).reshape(8, 4)


@pytest.fixture(scope="module")
def fast():
    torch.manual_seed(0)
    return lastuse.compile(nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 2)), X)


@pytest.fixture
def path(fast, tmp_path):
    fast.save(tmp_path / "model.lastuse")
    return tmp_path / "model.lastuse"


def rewrite(path, change):
    """Change the description, and give the file checksums that agree."""
    description, storages = container.read(path)
    change(description)
    container.write(path, description, {str(number): item for number, item in enumerate(storages)})


@pytest.mark.parametrize("released", [None, Path(__file__).parents[1] / "released/format_1.lastuse"])
def test_a_file_cut_anywhere_or_with_any_byte_changed_is_refused(path, released):
    whole = (released or path).read_bytes()
    for at in [*range(128), *range(128, len(whole), 41), len(whole) - 1]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(lastuse.FormatError, match=r"model\.lastuse"):
                lastuse.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\n", "not fully covered"),
        (lambda data: data.replace(b'"lastuse.format":"2"', b'"lastuse.format":"4"'), "format 4.*newer"),
        (lambda data: data[:-40] + bytes(8) + data[-32:], "weights have been altered"),
        (lambda data: b"PK\3\4" + data, "not a file that lastuse saved"),
    ],
)
def test_the_error_names_the_fault(path, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(lastuse.FormatError, match=message):
        lastuse.load(path)


def test_the_plan_is_verified_again(path):
    def overlap(description):
        for slot in description["planned"]["plan"]["slots"]:
            slot[2] = min(slot[2], 0)

    rewrite(path, overlap)
    with pytest.raises(lastuse.FormatError, match="overlaps"):
        lastuse.load(path)


def test_a_slot_outside_the_arena_is_refused(path):
    def misplace(description):
        next(slot for slot in description["planned"]["plan"]["slots"] if slot[1] == 0)[2] = -64

    rewrite(path, misplace)
    with pytest.raises(lastuse.FormatError, match="outside its block"):
        lastuse.load(path)


@pytest.mark.parametrize("part", ["capture", "plan"])
@pytest.mark.parametrize(
    "name",
    ["aten.from_file.default", "aten.save.default", "aten._print.default", "c10d.send.default", "no.such.op"],
)
def test_operators_that_reach_outside_are_refused(path, part, name):
    def swap(description):
        function = (description["capture"] if part == "capture" else description["planned"]["plan"])[
            "function"
        ]
        function["text"] = function["text"].replace("aten.linear.default", name, 1)

    rewrite(path, swap)
    with pytest.raises(lastuse.FormatError, match=name):
        lastuse.load(path)


def test_a_custom_operator_of_this_process_is_allowed(tmp_path):
    @torch.library.custom_op("saving::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    lastuse.compile(lambda x: twice(x) + 1, X).save(tmp_path / "file")
    assert torch.equal(lastuse.load(tmp_path / "file")(X), X * 2 + 1)


@pytest.mark.parametrize(("module", "name"), [("this", "Class"), ("subprocess", "Popen")])
def test_a_class_is_neither_imported_nor_made(path, module, name):
    def wrap(description):
        outcome = description["capture"]["outcome"]
        outcome[2] = ["object", [module, name, "object", []], [], [["value", outcome[2]]]]

    rewrite(path, wrap)
    result = lastuse.load(path)(X)
    assert result.value.shape == (8, 2)
    assert type(result).__bases__[0].__name__ == "SimpleNamespace"
    assert "this" not in sys.modules


def places(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(value, dict | list):
            yield from places(value)


def test_a_malformed_description_gives_only_lastuse_errors(path):
    whole, chance, refused = path.read_bytes(), random.Random(0), 0

    def spoil(description):
        holder, key = chance.choice(list(places(description)))
        holder[key] = chance.choice([None, -7, "text", [], {}, [[1]], 1 << 70])

    for _ in range(150):
        path.write_bytes(whole)
        rewrite(path, spoil)
        try:
            lastuse.load(path)
        except lastuse.Error:
            refused += 1
    assert refused > 50


def test_a_failed_save_leaves_the_old_file_and_nothing_else(fast, path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UsageError, match="No space"):
        fast.save(path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_bad_paths(fast, tmp_path):
    for path in (tmp_path, tmp_path / "absent" / "file", 3, "a\0b"):
        for function in (fast.save, lastuse.load):
            with pytest.raises(UsageError):
                function(path)
