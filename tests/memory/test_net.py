"""Under a limit, a large tensor that does not fit comes from a scratch file."""

import resource
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from memory_support import MIB, held_bytes, on_linux
from watching_support import comes_true, pauses_of

import lastuse
from lastuse.memory import net, scratch
from lastuse.memory.access import is_in_scratch
from lastuse.support.available import resident

pytestmark = on_linux


def with_room(free_bytes):
    """A limit under which code without a plan may take about so much."""
    return lastuse.limit((held_bytes() + free_bytes + 24 * MIB) * 16 // 15)


def test_what_fits_stays_in_memory_and_the_rest_does_not():
    with with_room(100 * MIB):
        before = resident().anonymous
        tensors = [torch.full((4 * MIB,), float(number)) for number in range(16)]
        assert resident().anonymous - before < 110 * MIB
        assert not any(map(is_in_scratch, tensors[:4])) and all(map(is_in_scratch, tensors[8:]))
        assert [item.mean().item() for item in tensors] == list(range(16))
    assert not is_in_scratch(torch.ones(64 * MIB)) and tensors[-1].eq(15).all()


def test_tensors_count_before_they_are_written():
    with with_room(100 * MIB):
        before, tensors = resident().anonymous, [torch.empty(4 * MIB) for _ in range(16)]
        for tensor in tensors:
            tensor.fill_(1)
        assert resident().anonymous - before < 110 * MIB


def test_a_tensor_moves_in_place_whoever_holds_it_and_loses_no_write():
    with with_room(100 * MIB):
        tensor, done = torch.zeros(8 * MIB, dtype=torch.int32), threading.Event()
        array, address, additions = tensor.numpy(), tensor.data_ptr(), []

        def add():
            while not done.is_set():
                additions.append(tensor.add_(1))

        (thread := threading.Thread(target=add)).start()
        while not additions:
            time.sleep(0.001)
        scratch.evict([address])
        done.set(), thread.join()
        assert is_in_scratch(tensor) and tensor.data_ptr() == address
        scratch.put_all_away()
        assert (array == len(additions)).all()


def test_tensors_give_way_to_memory_that_is_not_torchs():
    with with_room(100 * MIB):
        tensor = torch.full((16 * MIB,), 3.0)
        assert not is_in_scratch(tensor)
        _array = np.ones(40 * MIB + held_bytes() // 15 + 40 * MIB, np.uint8)
        assert comes_true(lambda: is_in_scratch(tensor)) and tensor.eq(3).all()


def test_a_storage_that_is_resized_is_not_taken_for_its_old_file():
    with with_room(16 * MIB):
        tensor = torch.ones(8 * MIB)
        assert is_in_scratch(tensor)
    tensor.untyped_storage().resize_(0)
    with with_room(200 * MIB):
        tensor.untyped_storage().resize_(32 * MIB)
        tensor.fill_(2)
        scratch.put_all_away()
        assert not is_in_scratch(tensor) and tensor.eq(2).all()


def test_too_little_disk_is_an_error_that_loses_nothing():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with with_room(40 * MIB):
        kept = torch.ones(4 * MIB)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MIB, before[1]))
        try:
            with pytest.raises(torch.OutOfMemoryError, match=r"File too large; set LASTUSE_SPILL_DIR"):
                torch.ones(32 * MIB)
            with pytest.raises(lastuse.UsageError, match="LASTUSE_SPILL_DIR"):
                scratch.evict([kept.data_ptr()])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert kept.add_(1).eq(2).all() and net.movable_bytes([kept.data_ptr()]) == kept.nbytes


def test_a_folder_that_is_memory_is_an_error_only_once_a_file_is_needed(monkeypatch):
    monkeypatch.setenv("LASTUSE_SPILL_DIR", "/dev/shm")
    with with_room(40 * MIB):
        assert torch.ones(MIB).all()
        with pytest.raises(torch.OutOfMemoryError, match="/dev/shm: it is on tmpfs"):
            torch.ones(32 * MIB)


def test_an_address_is_forgotten_with_its_mapping_even_if_no_finalizer_runs(monkeypatch):
    """As at exit, or after Ctrl-C. The sweeper would drop the pages of whatever came to that address."""
    with with_room(100 * MIB):
        tensor = scratch.allocate(MIB, torch.uint8)
        address = tensor.data_ptr()
        assert net.find(address)
        with monkeypatch.context() as patch:
            patch.setattr(weakref.finalize, "_shutdown", True)
            del tensor
        assert net.find(address) is None


def test_it_warns_once_where_no_model_is_called_and_arrays_pass_the_limit(capfd):
    script = """
        import time, numpy
        lastuse.limit(limit := held() + 50 * MIB)
        tensor = torch.ones(limit, dtype=torch.uint8)
        time.sleep(0.2), print("arrays", file=sys.stderr, flush=True)
        arrays = [(numpy.ones(limit, numpy.uint8), time.sleep(0.3)) for _ in range(2)]
    """
    pauses_of(script)
    before, after = capfd.readouterr().err.split("arrays\n")
    assert "warning" not in before and after.count("over its limit") == 1
