"""After a fork, each process keeps its own values of what is in scratch files."""

import os
import signal
import subprocess
import sys
from threading import Event, Thread

import pytest
import torch
from memory_support import MIB, held_bytes, on_linux
from torch.utils.data import DataLoader, Dataset
from watching_support import pauses_of

import lastuse
from lastuse.capture.capture import LOCK
from lastuse.devices.cpu import arena
from lastuse.memory import access, scratch

pytestmark = on_linux
COUNT = 8 * MIB


@pytest.fixture(params=["put there", "caught by the net"])
def sevens(request):
    """A list, so that a test can drop the only reference."""
    assert arena.is_available()
    if request.param == "put there":
        return [scratch.allocate(COUNT, torch.uint8).fill_(7)]
    with lastuse.limit(held_bytes()):
        return [torch.full((COUNT,), 7, dtype=torch.uint8)]


def holds(tensor, value):
    """Both in its memory and as a plan would fetch it. NumPy looks, since torch's threads do not survive."""
    scratch.put_all_away()
    return bool(
        (tensor.numpy() == value).all() and (access.read(tensor[:999], tensor.dtype).numpy() == value).all()
    )


def in_child(check, meanwhile=lambda: None):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(reading, 1)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    try:
        meanwhile()
    finally:
        os.write(writing, b"x")
        os.close(reading), os.close(writing)
    return os.waitpid(child, 0)[1] == 0


def test_the_child_sees_none_of_the_parents_writes(sevens):
    assert access.is_in_scratch(sevens[0])
    for value in (7, 8):
        assert in_child(lambda value=value: holds(sevens[0], value), lambda: sevens[0].add_(1))
    assert holds(sevens[0], 9) and access.is_in_scratch(sevens[0])


def test_the_child_keeps_what_the_parent_frees(sevens):
    def replace():
        sevens.clear()
        with lastuse.limit(held_bytes()):
            torch.full((COUNT,), 1, dtype=torch.uint8)

    assert in_child(lambda: holds(sevens[0], 7), replace)


def test_the_parent_sees_none_of_the_childs_writes(sevens):
    def write():
        sevens[0].numpy()[:] = 1
        return holds(sevens[0], 1)

    assert in_child(write) and holds(sevens[0], 7)


def test_a_file_can_be_read_into_a_tensor_after_a_fork(sevens):
    source = scratch.allocate(COUNT, torch.uint8).fill_(3)
    record = scratch.recipe_of(source).records[0]
    assert in_child(lambda: holds(sevens[0], 7), lambda: record.read_into(sevens[0], 0))
    assert holds(sevens[0], 3)


class Augmented(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index].add_(1).sum()


def test_a_data_loaders_workers_read_and_write_a_data_set_in_a_scratch_file(sevens):
    rows = sevens[0].view(8, -1)
    for value in (7, 8):
        batches = iter(DataLoader(Augmented(rows), 2, num_workers=2))
        rows.add_(1)
        assert torch.cat(list(batches)).tolist() == [(value + 1) * rows.size(1)] * 8
    assert holds(sevens[0], 9)


def test_without_a_compiler_the_child_gets_a_copy(tmp_path):
    script = """
        import os
        from lastuse.memory import net, scratch
        tensor, (reading, writing) = scratch.allocate(MIB, torch.uint8).fill_(7), os.pipe()
        if not (child := os.fork()):
            os.read(reading, 1)
            seen = int(tensor.numpy().max())
            tensor.numpy()[:] = 1
            os._exit(seen)
        tensor.add_(1), os.write(writing, b"x")
        pause(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        assert not net.is_loaded()
        pause(tensor.min().item())
    """
    assert [pause.note for pause in pauses_of(script, CXX="false", LASTUSE_CACHE_DIR=str(tmp_path))] == [7, 8]


@pytest.mark.parametrize("options", [[], ["-X", "faulthandler"]])
def test_a_real_crash_is_still_one(options):
    script = """
import ctypes, resource, torch, lastuse
from lastuse.memory import scratch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
lastuse.limit("auto")
scratch.evict([(tensor := torch.ones(1 << 20)).data_ptr()])
ctypes.string_at(8)
"""
    done = subprocess.run(
        [sys.executable, *options, "-c", script], capture_output=True, text=True, timeout=100
    )
    assert done.returncode == -signal.SIGSEGV and ("Segmentation fault" in done.stderr) == bool(options)


def test_a_child_can_capture_although_another_thread_was_compiling():
    model, x, is_held, is_forked = lastuse.compile(torch.neg), torch.ones(2), Event(), Event()

    def compile_slowly():
        with LOCK:
            is_held.set(), is_forked.wait()

    def call():
        signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(30)
        return model(x).tolist() == [-1, -1]

    (thread := Thread(target=compile_slowly)).start()
    is_held.wait()
    assert in_child(call, is_forked.set)
    thread.join()
