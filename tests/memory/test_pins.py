"""Spare memory goes to what is read most often, across calls and models."""

import torch
from gguf_support import EXPERTS, write_model
from memory_support import on_linux

import lastuse
from lastuse.memory import access, ledger
from lastuse.memory.experts import experts_of
from lastuse.memory.pins import Demand, Pins


class Item:
    pin_bytes, is_pinned, times_pinned = 10, False, 0

    def pin(self):
        self.is_pinned, self.times_pinned = True, self.times_pinned + 1

    def unpin(self):
        self.is_pinned = False


def model(count, reads=1.0):
    return Demand({Item(): reads for _ in range(count)})


def pinned(demand):
    return sum(item.is_pinned for item in demand.reads)


def test_a_draft_model_is_pinned_first_and_its_pins_stay():
    pins, large, draft = Pins(), model(20), model(4)
    for _ in range(30):
        for demand in (large, draft, draft, draft):
            pins.keep(demand, 60)
    assert (pinned(draft), pinned(large)) == (4, 2)
    assert all(item.times_pinned <= 1 for item in (*draft.reads, *large.reads))


def test_a_model_that_is_no_longer_called_loses_its_pins():
    pins, old, new = Pins(), model(6), model(6)
    for demand in (*[old] * 200, *[new] * 20):
        pins.keep(demand, 60)
    assert (pinned(old), pinned(new)) == (0, 6)


def test_pins_follow_the_room_and_leave_those_of_running_calls():
    pins, running, other = Pins(), model(3), model(6, reads=50)
    pins.keep(running, 50)
    for room, expected in ((50, 2), (40, 1), (70, 4)):
        pins.keep(other, room, [running])
        assert (pinned(running), pinned(other)) == (3, expected)


def test_experts_come_after_what_every_call_reads_and_in_the_order_of_their_use():
    pins, dense, experts = Pins(), [Item(), Item()], [Item() for _ in range(8)]
    demand = Demand(dict.fromkeys(experts, 0.0) | dict.fromkeys(dense, 1.0))
    for call in range(100):
        pins.keep(demand, 40)
        pins.note_uses([experts[7], experts[call % 8 if call % 2 else 4]])
    assert {item for item in demand.reads if item.is_pinned} == {*dense, experts[7], experts[4]}


@on_linux
def test_a_mixture_pins_the_experts_that_its_tokens_use(tmp_path, monkeypatch):
    path, ids = write_model(tmp_path / "model.gguf", "qwen3moe", types=["Q4_K"]), torch.tensor([[5]])
    mixture = lastuse.from_pretrained(tmp_path, gguf_file=path.name)
    weights = [item for item in mixture.parameters() if item.dim() == 3]
    experts = [own for item in weights for own in experts_of(access.recipe_of(item), item.stride(0))]
    unused = sum(record.nbytes for own in experts for record in own.records) * (EXPERTS - 2) // EXPERTS
    monkeypatch.setattr(ledger, "room_for_pins", lambda *_: path.stat().st_size - unused + 300_000)
    with torch.no_grad():
        expected, fast = mixture(ids).logits, lastuse.compile(mixture, ids, memory="auto")
        for _ in range(4):
            torch.testing.assert_close(fast(ids).logits, expected, rtol=1e-3, atol=1e-4)
    records = [record for own in experts for record in own.records]
    used = [record for record in records if record in ledger.HOST_LEDGER.pins._uses]
    assert len(used) == len(records) // 2 and all(record.is_pinned for record in used)
    assert not all(record.is_pinned for record in records)
