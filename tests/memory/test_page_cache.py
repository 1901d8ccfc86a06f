"""Checkpoints and scratch files that are read and written past the page cache."""

import copy
import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf_support import write_model
from memory_support import MIB, held_bytes, network, on_linux, on_meta, published, tight
from torch import nn
from watching_support import comes_true, pauses_of

import lastuse
from lastuse.devices.cpu.device import Cpu
from lastuse.ir.fetching import DiskRates
from lastuse.jit import problem
from lastuse.memory import (
    access,
    ahead,
    direct,
    gradients,
    growth,
    page_cache,
    rates,
    scratch,
    staging,
    warming,
)
from lastuse.memory.direct import Span
from lastuse.memory.encodings import Encoding
from lastuse.memory.files import File, copied_pins
from lastuse.memory.ledger import HOST_LEDGER
from lastuse.memory.mappings import bytes_of, memory_file_system
from lastuse.memory.records import Record
from lastuse.ops.caches import put_in_store
from lastuse.support import available

pytestmark = on_linux
IDS = torch.randint(300, (3, 40))


@pytest.fixture(autouse=True)
def without_page_cache(monkeypatch, tmp_path):
    if memory_file_system(tmp_path):
        pytest.skip("temporary files are in memory here")
    monkeypatch.setenv("LASTUSE_PAGE_CACHE", "0")


@pytest.fixture(params=["allowed", "refused"])
def direct_transfers(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "no O_DIRECT here")

    if request.param == "refused":
        monkeypatch.setattr(direct, "_open_directly", refuse)


@pytest.fixture
def reads(monkeypatch):
    """Each span that is read, and whether that was into the buffer."""
    found, read = [], direct.read
    monkeypatch.setattr(
        direct, "read", lambda span, pages=None: found.append((span, pages is not None)) or read(span, pages)
    )
    return found


def cached_bytes(*tensors):
    stores = {record.store for tensor in tensors for record in access.recipe_of(tensor).records}
    return sum(direct.cached_bytes(item.descriptor, 0, os.fstat(item.descriptor).st_size) for item in stores)


def random_file(path, length):
    path.write_bytes(data := np.random.default_rng(0).bytes(length))
    return File.open(path), data


def layers(count=6, width=1024):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count))).eval()


def mapped(make, path):
    """The model from its file, and the same in memory."""
    eager = published(make(), path, torch.float32)
    return lastuse.map_weights(on_meta(make), path), eager


@pytest.mark.parametrize("is_limited", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_runs_with_none_of_its_file_in_the_page_cache(tmp_path, direct_transfers, is_limited, dtype):
    eager = published(network(), path := tmp_path / "model.safetensors", dtype)
    model = lastuse.map_weights(on_meta(), path)
    fast = lastuse.compile(model, memory=tight() if is_limited else None)
    with torch.no_grad():
        for ids in (IDS, IDS[:1, :1], IDS):
            torch.testing.assert_close(fast(ids), eager(ids), rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(model(IDS), eager(IDS))
    assert cached_bytes(model[1].weight) == 0
    assert (fast.plan.fetched_bytes == 0) == bool(copied_pins()) == is_limited


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_call_reads_what_its_plan_says_and_reads_it_ahead(tmp_path, reads, budget):
    def make():
        return nn.Sequential(nn.Linear(512, 6000, bias=False), nn.GELU(), nn.Linear(6000, 512, bias=False))

    (model, eager), x = mapped(make, tmp_path / "model.safetensors"), torch.randn(600, 512)
    with torch.no_grad():
        fast = lastuse.compile(model, x, budget=budget)
        reads.clear()
        torch.testing.assert_close(fast(x), eager(x), rtol=1e-4, atol=1e-5)
    assert sum(span.length for span, _ in reads) == pytest.approx(fast.plan.fetched_bytes, rel=0.05)
    assert all(is_ahead for _, is_ahead in reads)
    assert fast.plan.process_breakdown["buffers for reading"] and "past the page cache" in str(fast.plan)


def test_a_cache_is_read_once_when_it_is_given_room(reads):
    keys = torch.randn(1, 16, 2000, 64)
    stored = put_in_store(keys)
    reads.clear()
    grown = growth.with_room(stored, 2, 2001, 2001, in_store=True)
    assert sum(span.length for span, _ in reads) == keys.nbytes
    assert torch.equal(grown, keys)


def test_an_encoded_mixture_reads_only_the_chosen_experts(tmp_path, reads, monkeypatch):
    path, ids = write_model(tmp_path / "model.gguf", "qwen3moe"), torch.tensor([[5]])
    model = lastuse.from_pretrained(tmp_path, gguf_file=path.name)
    with torch.no_grad():
        expected, fast = model(ids).logits, lastuse.compile(model, ids)
        reads.clear()
        torch.testing.assert_close(fast(ids).logits, expected, rtol=1e-3, atol=1e-4)
    assert sum(span.length for span, _ in reads) == pytest.approx(fast.plan.fetched_bytes, rel=0.05)
    assert fast.plan.fetched_bytes < 0.7 * path.stat().st_size
    assert all(is_ahead for _, is_ahead in reads)


def test_reads_are_right_whatever_was_forecast(tmp_path, direct_transfers):
    (file, data), random = random_file(tmp_path / "file", 6 * MIB + 5), np.random.default_rng(1)
    starts = random.integers(len(data) - 1, size=40).tolist()
    spans = [Span(file, start, min(int(random.integers(1, MIB)), len(data) - start)) for start in starts]
    held = []
    with ahead.reading_ahead(spans[:30], 2 * MIB, announces=False):
        for span in (*spans[:8], *spans[15:], *spans[3:12]):
            held = [*held[-2:], (span, file.window(span.offset, span.length))]
            assert all(bytes_of(window) == data[item.offset : item.end] for item, window in held)
        ahead.announce([Span(file, 100, 3 * MIB)])
        assert file.read(100, 5 * MIB) == data[100 : 100 + 5 * MIB]


def test_a_file_that_is_cut_short_in_mid_call_is_an_error(tmp_path):
    file, _ = random_file(tmp_path / "file", MIB)
    os.truncate(tmp_path / "file", 1000)
    with ahead.reading_ahead([Span(file, 0, MIB)], 4 * MIB, False), pytest.raises(lastuse.FormatError):
        file.window(0, MIB)


def test_writes_at_any_offset_reach_the_mapping_and_void_what_was_read_ahead(direct_transfers):
    tensor, random = scratch.allocate(5 * MIB + 3, torch.uint8), np.random.default_rng(2)
    store, expected = access.recipe_of(tensor).records[0].store, tensor.fill_(9).numpy().copy()
    aligned = direct.new_pages(3 * MIB)
    small = (1, 2, 0), (4090, 12, 0), (8192, 4096, 0), (5 * MIB - 1, 4, 1)
    for offset, length, skipped in (*small, (77, 3 * MIB - 80, 77), (5, 3 * MIB, 0)):
        aligned[:] = random.integers(256, size=len(aligned), dtype=np.uint8)
        expected[offset : offset + length] = data = aligned[skipped : skipped + length]
        with ahead.reading_ahead([Span(store, 0, len(tensor))], 16 * MIB, False):
            store.write(offset, data.data)
            assert (access.read(tensor, torch.uint8).numpy() == expected).all()
        assert (tensor.numpy() == expected).all()
    scratch.put_away(tensor)
    assert cached_bytes(tensor) == 0


def test_a_forked_child_sees_no_direct_write():
    lastuse.compile(nn.Linear(2, 2), torch.ones(2))  # builds the net
    tensor, (reading, writing) = scratch.allocate(MIB, torch.uint8).fill_(7), os.pipe()
    if not (child := os.fork()):
        os.read(reading, 1)
        os._exit(int((tensor.numpy() != 7).any()))
    try:
        for (part,) in staging.staged([part] for part in tensor.split(300_000)):
            part += 1
    finally:
        os.write(writing, b"x")
    assert os.waitpid(child, 0)[1] == 0 and (tensor == 8).all()


@pytest.mark.parametrize(("clip", "batches"), [(None, 1), (0.1, 2)])
def test_training_follows_eager_and_leaves_no_page_behind(monkeypatch, direct_transfers, clip, batches):
    monkeypatch.setattr(Cpu, "update_elements", 30_001)
    monkeypatch.setattr(gradients, "BLOCK_BYTES", 90_000)

    def loss(model, ids):
        return model(ids).square().mean()

    model = copy.deepcopy(eager := network())
    own, others = (torch.optim.AdamW(item.parameters(), 1e-2, eps=1e-4) for item in (model, eager))
    step = lastuse.train_step(model, loss=loss, optimizer=own, clip_grad_norm=clip, memory=tight())
    for _ in range(3):
        for call in (step.accumulate, step)[-batches:]:
            call(IDS), loss(eager, IDS).backward()
        nn.utils.clip_grad_norm_(eager.parameters(), clip or 1e9)
        others.step(), others.zero_grad()
    weights = [model[at].weight for at in (0, 1, 4)]
    assert cached_bytes(*weights, *(own.state[item]["exp_avg"] for item in weights)) == 0
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("writer", ["Python", "another process"])
def test_a_model_with_copied_pins_outlasts_its_overwritten_checkpoint(tmp_path, writer):
    (model, eager), x = mapped(layers, path := tmp_path / "model.safetensors"), torch.randn(2, 1024)
    with torch.no_grad():
        fast = lastuse.compile(model, x, memory=tight())
        fast(x)
        if writer == "Python":
            path.write_bytes(b"gone")
        else:
            subprocess.run([sys.executable, "-c", f"open({str(path)!r}, 'w')"], check=True)
        for call in (model, fast):
            torch.testing.assert_close(call(x), eager(x), rtol=1e-4, atol=1e-5)
    assert copied_pins() and not any(pin.is_lost for pin in copied_pins())


def test_copied_pins_give_way_to_other_code_and_come_back(tmp_path):
    (model, eager), x = mapped(lambda: layers(12), tmp_path / "model.safetensors"), torch.randn(2, 1024)
    with torch.no_grad():
        expected = lastuse.compile(eager, x)(x)
        fast = lastuse.compile(model, x, memory=(limit := held_bytes() * 9 // 8 + 160 * MIB))
        fast(x)
        assert HOST_LEDGER.pins.bytes > 40 * MIB and not any(pin.is_lost for pin in copied_pins())
        # `malloc` might reuse what is resident already, and the net might send a tensor to a file.
        foreign = direct.new_pages(limit - HOST_LEDGER.held_bytes() - 32 * MIB)
        foreign.fill(1)
        assert comes_true(lambda: any(pin.is_lost for pin in copied_pins()))  # by the sweeper's thread
        torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-5)
        assert available.resident().anonymous < limit
        del foreign
        torch.testing.assert_close(fast(x), expected, rtol=1e-4, atol=1e-5)
    assert HOST_LEDGER.pins.bytes > 32 * MIB and not any(pin.is_lost for pin in copied_pins())


NEW_TENSORS = """
    from lastuse.memory.access import is_in_scratch
    from lastuse.memory.files import copied_pins
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(24))).eval()
    torch.set_grad_enabled(False)
    lastuse.compile(nn.Linear(2, 2).eval(), torch.ones(2, 2))  # imports
    fast = lastuse.compile(lastuse.map_weights(model, sys.argv[1]), memory=held() + 200 * MIB)
    before, tensors = fast(x := torch.ones(2, 1024)), []
    assert len(copied_pins()) == 24
    while not any(pin.is_lost for pin in copied_pins()):
        tensors.append(torch.empty(8 * MIB, dtype=torch.uint8))  # untouched, so the sweeper does not see it
        assert not is_in_scratch(tensors[-1])
    assert torch.equal(fast(x), before)
    pause(len(tensors))
"""


def test_copied_pins_give_way_to_a_new_tensor_before_it_is_touched(tmp_path):
    published(layers(24), path := tmp_path / "model.safetensors", torch.float32)
    (pause,) = pauses_of(NEW_TENSORS, path)
    assert 0 < pause.note < 200 // 8


BESIDE_LOST_PINS = """
    import copy
    def layers(count):
        return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(count)))
    with torch.device("meta"):
        large = layers(48).eval()
    limit = status_bytes("RssAnon") + 300 * MIB
    fast = lastuse.compile(lastuse.map_weights(large, sys.argv[1]), memory=limit)
    with torch.no_grad():
        fast(torch.ones(2, 1024)), fast(torch.ones(2, 1024))
    lastuse.apply(small := layers(24), train=True, memory=limit)
    copies = [copy.deepcopy(small) for _ in range(2)]
    pause(limit)
"""


def test_the_libraries_pages_still_count_once_pins_have_given_way(tmp_path):
    published(layers(48), path := tmp_path / "model.safetensors", torch.float32)
    (pause,) = pauses_of(BESIDE_LOST_PINS, path)
    # The libraries have more than this. The peak is no measure, since scratch pages may pass the limit.
    assert pause.anonymous + 32 * MIB <= pause.note


@pytest.mark.parametrize(
    ("setting", "free_bytes", "is_used"), [("", 1 << 40, True), ("", MIB, False), ("1", MIB, True)]
)
def test_by_default_it_is_used_where_it_has_room(tmp_path, monkeypatch, setting, free_bytes, is_used):
    monkeypatch.setenv("LASTUSE_PAGE_CACHE", setting)
    monkeypatch.setattr(available, "free_bytes", lambda: free_bytes)
    _model, _ = mapped(network, tmp_path / "model.safetensors")
    with lastuse.limit("1000GiB"):
        assert page_cache.is_used() == is_used
    assert page_cache.is_used()


def test_another_setting_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("LASTUSE_PAGE_CACHE", "off")
    with pytest.raises(lastuse.UsageError, match="must be 0 or 1"):
        mapped(network, tmp_path / "model.safetensors")
    with pytest.raises(lastuse.UsageError, match="must be 0 or 1"):
        lastuse.limit("1000GiB")
    assert HOST_LEDGER.limit_bytes is None


def test_a_disks_rate_is_measured_once(tmp_path, monkeypatch, reads):
    monkeypatch.setattr(rates, "cache_directory", lambda: tmp_path)
    file, found = random_file(tmp_path / "file", 21 * MIB)[0], []
    for _ in range(2):
        monkeypatch.setattr(rates, "_known", {})
        found.append((rates.of_stores([file]), len(reads)))
    assert found[0] == found[1] and found[0][1] > 0


def test_a_slow_disk_makes_a_plan_read_its_weights_less_often(tmp_path, monkeypatch):
    def make():
        return nn.Sequential(nn.Linear(512, 4096), nn.GELU(), nn.Linear(4096, 512))

    (model, _), x, plans = mapped(make, tmp_path / "model.safetensors"), torch.randn(4000, 512), []
    for rate in (1e12, 1e6):
        monkeypatch.setattr(problem, "disk_rates", lambda *_, rate=rate: DiskRates(rate))
        with torch.no_grad():
            plans.append(lastuse.compile(model, x, budget="56MiB").plan)
    fast, slow = plans
    assert slow.fetched_bytes <= fast.fetched_bytes and slow.slowdown > fast.slowdown


def test_a_file_in_memory_is_mapped_and_never_warmed(monkeypatch):
    with open(os.memfd_create("weights"), "wb") as memory:
        memory.write(bytes(MIB)), memory.flush()
        file = File.open(Path(f"/proc/self/fd/{memory.fileno()}"))
    monkeypatch.setattr(warming.threading, "Thread", None)
    with warming.warming([Record(file, 0, Encoding.plain(torch.uint8), MIB)]):
        assert not file.is_direct
