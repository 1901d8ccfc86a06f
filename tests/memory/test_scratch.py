import os
import resource
import shutil
import stat

import pytest
import torch
from memory_support import MIB, on_linux
from safetensors.torch import load_file, save_file

import lastuse
from lastuse.memory import scratch, scratch_files, spilling
from lastuse.memory.access import is_in_scratch
from lastuse.support.available import resident

pytestmark = on_linux


def test_a_spilled_tensor_is_the_same_object_with_the_same_values_and_views():
    whole = torch.randn(300, 300)
    part, expected = whole[7:].t().detach(), whole.clone()
    spilling.spill(spilling.movable([whole, part]))
    assert is_in_scratch(whole) and is_in_scratch(part)
    part.add_(1), expected[7:].add_(1)
    scratch.put_all_away()
    assert torch.equal(whole, expected)


@pytest.mark.parametrize("alias", [torch.Tensor.detach, torch.Tensor.t, torch.Tensor.numpy])
def test_a_storage_that_something_else_holds_stays(alias):
    tensor = torch.randn(300, 300)
    held = alias(tensor)
    assert not spilling.movable([tensor])
    del held
    assert spilling.movable([tensor])


def test_spilling_from_a_mapped_file_keeps_what_was_written_beside_it(tmp_path):
    save_file({"a": torch.ones(50_001), "b": torch.ones(50_001)}, tmp_path / "file")
    first, second = (item.detach() for item in load_file(tmp_path / "file").values())
    first[0] = first[-1] = second[0] = second[-1] = 5
    spilling.spill(spilling.movable([first]))
    assert is_in_scratch(first) and first.sum() == second.sum() == 50_009


def test_putting_away_empties_the_resident_set():
    tensor = scratch.allocate(16 * MIB, torch.float32).fill_(2)
    before = resident().in_files
    scratch.put_away(tensor)
    assert before - resident().in_files > 48 * MIB
    assert tensor.sum() == 32 * MIB


def test_the_file_is_private_has_no_name_and_does_not_grow_with_reuse(tmp_path, monkeypatch):
    if "memory" in refusal(tmp_path, monkeypatch):
        pytest.skip("temporary files are in memory here")
    kept = scratch.allocate(10, torch.float32)
    for _ in range(5):
        assert not scratch.allocate(MIB, torch.uint8).add_(1).sub(1).any()
    status = os.fstat(scratch.recipe_of(kept).records[0].store.descriptor)
    assert (status.st_nlink, stat.S_IMODE(status.st_mode), os.listdir(tmp_path)) == (0, 0o600, [])
    assert status.st_size < 2 * MIB


def refusal(folder, monkeypatch, length=1):
    monkeypatch.setenv("LASTUSE_SPILL_DIR", str(folder))
    try:
        scratch.reserve([length])
    except lastuse.UsageError as error:
        return str(error)
    return ""


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a tmpfs")
def test_a_folder_that_is_memory_is_refused_by_name(monkeypatch):
    assert "/dev/shm: it is on tmpfs" in refusal("/dev/shm", monkeypatch)


def test_too_little_disk_is_an_error_at_once(monkeypatch):
    folder = scratch_files.usable_folder()
    assert "of the disk" in refusal(folder, monkeypatch, 2 * shutil.disk_usage(folder).total)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, before[1]))
    try:
        message = refusal(folder, monkeypatch, 9 * MIB)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "File too large" in message


def test_a_forked_child_that_frees_a_tensor_leaves_it_to_the_parent():
    tensors = [scratch.allocate(MIB, torch.uint8).fill_(7)]
    if not (child := os.fork()):
        tensors.clear()
        os._exit(0)
    os.waitpid(child, 0)
    scratch.put_all_away()
    assert tensors[0].eq(7).all()
