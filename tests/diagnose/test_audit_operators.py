import itertools

import pytest
import torch
from torch import Tensor

import lastuse

SIZE = 4096
numbers = itertools.count()


def operator(body):
    def kernel(x: Tensor, like: Tensor) -> Tensor:
        return body(x, like)

    return torch.library.custom_op(f"audited::op{next(numbers)}", kernel, mutates_args=())


def findings(op, **options):
    with lastuse.audit(**options) as report:
        op(torch.ones(1024), torch.ones(1024))
    return [(finding.kind, finding.name.rpartition(".")[2], finding.bytes) for finding in report.findings]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x, like: x * 2, [("unused", "like", SIZE)]),
        (lambda x, like: x * like.shape[0], [("shape_only", "like", SIZE)]),
        (lambda x, like: x + torch.ones_like(like), [("shape_only", "like", SIZE)]),
        (lambda x, like: x + like, []),
        (lambda x, like: torch.from_numpy(x.numpy() + like.numpy()), []),
    ],
)
def test_inputs_of_a_custom_operator(body, expected):
    assert findings(operator(body)) == expected


def test_a_true_declaration_is_the_fix():
    op = operator(lambda x, like: x * like.shape[0])
    lastuse.register_op(op, shape_only="like")
    assert findings(op, strict=True) == []
    x = torch.ones(3)
    with lastuse.audit(strict=True):
        op(x, x)


def test_a_false_declaration_is_reported_and_cannot_be_allowed():
    op = operator(lambda x, like: x + like)
    lastuse.register_op(op, shape_only="like")
    assert findings(op) == [("false_declaration", "like", 0)]
    with pytest.raises(lastuse.UnusedInputError, match="declared shape-only"):
        findings(op, strict=True, allow=["*"])


def test_the_kernel_runs_once():
    calls = []
    findings(operator(lambda x, like: calls.append(1) or x + like))
    assert calls == [1]


def test_an_input_passed_on_to_another_operator_is_judged_there():
    inner = operator(lambda x, like: x * like.numel())
    assert findings(operator(inner)) == [("shape_only", "like", SIZE)] * 2


def test_what_a_custom_operator_saves_for_backward():
    op = operator(lambda x, like: x * x + like)
    op.register_autograd(
        lambda ctx, grad: (2 * grad * ctx.saved_tensors[0], grad),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    weight = torch.ones(1024, requires_grad=True)
    assert findings(lambda x, like: op(x * weight, like + weight).sum().backward()) == [
        ("unused", "like", SIZE)
    ]


def test_an_operator_defined_through_a_library():
    with torch.library._scoped_library("audited_too", "FRAGMENT") as library:
        library.define("first(Tensor x, Tensor like) -> Tensor")
        library.impl("first", lambda x, like: x.clone(), "CPU")
        assert findings(torch.ops.audited_too.first) == [("unused", "like", SIZE)]


def test_a_native_kernel_is_not_judged():
    with lastuse.audit() as report:
        torch.ops._test.cat([torch.ones(2), torch.ones(2)])
        torch.ops.onednn.qlinear_prepack(torch.ones(2, 2, dtype=torch.int8), [2, 2])
    assert report.findings == []
    assert "whose kernel is native" in report.notes[0]


@pytest.mark.parametrize(
    ("body", "names"),
    [
        (lambda x, like: x * len(like), ["Pass.like"]),
        (lambda x, like: x * float(like.view(-1).detach().numpy()[0]), []),
    ],
)
def test_a_saved_tensor_passed_to_a_custom_operator_is_judged_there(body, names):
    op = operator(body)

    class Pass(torch.autograd.Function):
        @staticmethod
        def forward(ctx, like):
            ctx.save_for_backward(like)
            return like.clone()

        @staticmethod
        def backward(ctx, grad):
            return op(grad, *ctx.saved_tensors)

    with lastuse.audit() as report:
        Pass.apply(torch.ones(3, requires_grad=True)).sum().backward()
    assert [finding.name for finding in report.findings if "::" not in finding.name] == names
