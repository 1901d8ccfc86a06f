"""A buffer that each block of a loop overwrites does not keep the loop from being tiled."""

import copy

import pytest
import torch
import transformers
from checks import assert_same_gradients, check, operators

import lastuse


def operands():
    return [torch.randn(200, 8), torch.randn(8, 500)]


def chunked(x, weight):
    buffer, total = x.new_empty(len(x), 300), x.new_zeros(len(x), 8)
    for start in (0, 300):
        columns = weight[:, start : start + 300]
        part = buffer[: len(x), : columns.size(1)]
        torch.mm(x, columns, out=part)
        part.add_(1)
        part.copy_(part.double().softmax(1))
        total[: len(x)].addmm_(part, columns.t())
    return total


def test_a_loop_through_a_work_buffer_is_tiled():
    fast = check(chunked, operands, 1e-5, budget=100_000)  # the buffer has 240,000 bytes
    assert "aten.mm.out" not in operators(fast.plan)


def test_exact_keeps_the_buffer():
    assert "aten.mm.out" in operators(check(chunked, operands, exact=True).plan)


def reads_an_earlier_block(x, weight):
    buffer = x.new_empty(len(x), 300)
    torch.mm(x, weight[:, :300], out=buffer)
    torch.mm(x, weight[:, 300:], out=buffer[:, :200])
    return buffer.sum(1)


def reads_through_an_older_view(x, weight):
    part = x.new_zeros(len(x), 600)[:, :500]
    rows = part[:5]
    torch.mm(x, weight, out=part)
    return part.sum(1), rows + 1


def reads_a_target_that_was_partly_overwritten(x, weight):
    part = x.new_zeros(len(x), 600)[:, :500]
    torch.mm(x, weight, out=part)
    part[:7].copy_(part[7:14] * 2)
    return part.sum(0)


def reads_beside_the_target(x, weight):
    buffer = x.new_ones(len(x), 600)
    torch.mm(x, weight, out=buffer[:, :500])
    return buffer[:, 400:].sum(1)


def returns_a_view_of_it(x, weight):
    buffer = x.new_zeros(len(x), 600)
    return torch.mm(x, weight, out=buffer[:, :500])[3:], buffer


def writes_to_an_argument(x, weight):
    torch.mm(x[:8], weight[:, 8:16], out=weight[:, :8])
    return x.sum()


def adds_to_what_it_held(x, weight):
    part = x.new_ones(len(x), 600)[:, :500]
    return torch.addmm(part, x, weight, out=part).sum(1)


def is_broadcast_into(x, weight):
    part = x.new_zeros(len(x), 600)[:, :500]
    first = torch.mm(x, weight, out=part).sum(1)
    return first, part.copy_(weight[0]).sum(0)


@pytest.mark.parametrize(
    "function",
    [
        reads_an_earlier_block,
        reads_through_an_older_view,
        reads_a_target_that_was_partly_overwritten,
        reads_beside_the_target,
        returns_a_view_of_it,
        writes_to_an_argument,
        adds_to_what_it_held,
        is_broadcast_into,
    ],
)
def test_a_buffer_whose_older_contents_matter_is_eagers(function):
    check(function, operands, 1e-5)


def test_the_loss_of_trls_head_fits_in_little_more_than_the_models_own():
    add_fused_lm_head = pytest.importorskip("trl.trainer.utils").add_fused_lm_head
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4096, use_cache=False, **sizes))
    reference, ids = copy.deepcopy(model), torch.randint(4096, (4, 256))
    add_fused_lm_head(model)
    inputs = {"input_ids": ids, "labels": ids}
    own = lastuse.compile(model, kwargs=inputs, train=True, budget="min").plan.peak_bytes
    fast = lastuse.compile(model, train=True, budget=int(1.2 * own), whole=True)
    fast(**inputs, fused_lm_head=True).loss.backward()
    reference(**inputs).loss.backward()
    assert_same_gradients(model, reference, 1e-4)
