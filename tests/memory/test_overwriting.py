"""Whatever overwrites the file that weights are mapped from leaves a good file and a good model."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from memory_support import network, on_linux, on_meta, unread
from safetensors.torch import load_file, save_file

import lastuse
from lastuse.memory import leases, overwriting

IDS = torch.randint(300, (3, 40), generator=torch.Generator().manual_seed(0))
MATRICES = {"0.weight", "1.weight", "4.weight"}
OTHER = {"other": torch.arange(5.0)}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def without_leases(monkeypatch):
    monkeypatch.setattr(leases, "leases_library", lambda: None)


@pytest.fixture(params=["as it is", "without leases"])
def either_way(request):
    if request.param == "without leases":
        request.getfixturevalue("without_leases")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def mapped(path):
    torch.save((eager := network()).state_dict(), path)
    return eager, lastuse.map_weights(on_meta(), path)


def assert_alike(model, eager, ids=IDS):
    torch.testing.assert_close(model(ids), eager(ids), rtol=1e-4, atol=1e-5)


def through_file(mode):
    def write(state, path):
        with open(path, mode) as file:
            torch.save(state, file)
            file.truncate()

    return write


def through_link(link):
    def write(state, path):
        link(path, other := path.with_name("link"))
        torch.save(state, other)

    return write


def copied(state, path):
    torch.save(state, other := path.with_name("other"))
    shutil.copyfile(other, path)


def in_thread(state, path):
    with ThreadPoolExecutor() as pool:
        pool.submit(torch.save, state, path).result()


def after(change):
    return lambda state, path: (change(path), torch.save(state, path))


WRITERS = {
    "by path": torch.save,
    "old format": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "wb": through_file("wb"),
    "r+b": through_file("r+b"),
    "symbolic link": through_link(os.symlink),
    "hard link": through_link(os.link),
    "copyfile": copied,
    "thread": in_thread,
    "truncate": after(lambda path: os.truncate(path, 10)),
    "touch": after(lambda path: os.utime(path, (1, 1))),
    "tofile": after(lambda path: np.zeros(9).tofile(path)),
    "memmap": after(lambda path: np.memmap(path, mode="r+").fill(0)),
    "script": after(lambda path: torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(str(path))),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_each_way_of_writing(path, write):
    eager, model = mapped(path)
    write(OTHER, path)
    torch.testing.assert_close(torch.load(path), OTHER)
    assert torch.equal(model(IDS), eager(IDS)) and unread(model) >= MATRICES


@pytest.mark.usefixtures("either_way")
def test_a_model_is_saved_over_its_file_again_and_again(path):
    eager, model = mapped(path)
    twin = lastuse.map_weights(on_meta(), path)
    before = eager(IDS)
    for _ in range(2):
        for side in (eager, model):
            side[4].bias.add_(1)
        torch.save(model.state_dict(), path)
        torch.testing.assert_close(torch.load(path), eager.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(IDS), eager(IDS)) and torch.equal(twin(IDS), before)


@pytest.mark.usefixtures("without_leases")
def test_safetensors_writes_over_it(tmp_path):
    save_file((eager := network()).state_dict(), path := tmp_path / "model.safetensors")
    model = lastuse.map_weights(on_meta(), path)
    save_file(OTHER, path)
    torch.testing.assert_close(load_file(path), OTHER)
    assert torch.equal(model(IDS), eager(IDS))


@pytest.mark.usefixtures("either_way")
def test_a_file_that_was_open_for_writing_all_along():
    with tempfile.NamedTemporaryFile() as file:
        torch.save((eager := network()).state_dict(), file)
        model = lastuse.map_weights(on_meta(), file.name)
        file.seek(0)
        file.write(bytes(os.path.getsize(file.name)))
        file.flush()
        assert torch.equal(model(IDS), eager(IDS))


def natively(path):
    """With the GIL held, and past every hook of Python's."""
    assert ctypes.PyDLL(None).truncate(os.fsencode(path), ctypes.c_int64(0)) == 0


def from_outside(path):
    subprocess.run([sys.executable, "-S", "-c", "import sys; open(sys.argv[1], 'wb')", path], check=True)


@on_linux
@pytest.mark.parametrize("write", [lambda path: os.truncate(path, 0), natively, from_outside])
@pytest.mark.parametrize("memory", [None, "auto"])
def test_calls_that_are_running_keep_their_weights(path, write, memory):
    if write in (natively, from_outside) and leases.leases_library() is None:
        pytest.skip("a lease needs the native code")
    eager, model = mapped(path)
    fast, done, started = lastuse.compile(model, IDS[:1, :2], memory=memory), False, threading.Event()

    @torch.no_grad()
    def call_until_done():
        while not done:
            started.set()
            assert_alike(fast, eager, IDS[:1, :2])

    assert_alike(fast, eager, IDS[:1, :2])
    with ThreadPoolExecutor() as pool:
        calls = pool.submit(call_until_done)
        try:
            started.wait()
            write(path)
        finally:
            done = True
        calls.result()
    assert path.stat().st_size == 0 and unread(model) == MATRICES
    assert_alike(fast, eager, IDS[:1, :2])


@on_linux
@pytest.mark.usefixtures("without_leases")
def test_a_writer_that_nothing_sees_is_noticed_afterwards(path):
    _, model = mapped(path)
    from_outside(path)
    with pytest.raises(lastuse.FormatError, match="overwritten"):
        model(IDS)


@pytest.mark.usefixtures("either_way")
def test_without_room_for_a_copy_the_write_is_refused(path, monkeypatch):
    eager, model = mapped(path)
    before = path.read_bytes()
    monkeypatch.setattr(overwriting, "_folder_for", lambda file: path.with_name("absent"))
    for write in (torch.save, through_file("wb")):
        with pytest.raises(lastuse.UsageError, match="needs a copy"):
            write(model.state_dict(), path)
    assert path.read_bytes() == before and torch.equal(model(IDS), eager(IDS))


@on_linux
@pytest.mark.usefixtures("without_leases")
def test_a_loaded_model_and_its_file(path):
    lastuse.compile(eager := network(), IDS).save(path)
    loaded = lastuse.load(path, memory="auto")
    loaded.save(path)
    again = lastuse.load(path, memory="auto")
    path.write_bytes(b"gone")
    assert_alike(loaded, eager)
    assert_alike(again, eager)


@on_linux
def test_a_model_that_has_gone_holds_nothing(path):
    mapped(path)
    before = len(os.listdir("/proc/self/fd")), len(overwriting._protected)
    model = mapped(path)[1]
    path.write_bytes(b"")
    del model
    assert len(os.listdir("/proc/self/fd")) <= before[0] and len(overwriting._protected) <= before[1]
