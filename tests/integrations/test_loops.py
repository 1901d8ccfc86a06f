"""Other people's training loops give eager's figures after one line of lastuse."""

import os
from unittest import mock

import pytest
import torch
from loop_examples import compare

import lastuse


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It keeps its settings in singletons and in the environment."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="true"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.mark.parametrize(
    ("name", "library", "tolerance"),
    [
        ("plain", "transformers", 1e-4),
        ("with_accelerate", "accelerate", 2e-3),
        ("with_lightning", "lightning", 1e-4),
        ("gan", "torch", 1e-4),
        ("trl_sft", "trl", 1e-3),
        ("trl_dpo", "trl", 1e-3),
    ],
)
def test_a_loop_has_its_model_planned_whole(name, library, tolerance):
    pytest.importorskip(library)
    assert not compare(name, tolerance).plan.eager_parts


def test_a_step_takes_accelerates_optimizer_and_accumulates_when_that_would():
    accelerator = pytest.importorskip("accelerate").Accelerator(gradient_accumulation_steps=2)
    model = torch.nn.Linear(1, 1, bias=False)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    step = lastuse.train_step(model, loss=lambda model, x: model(x).sum(), optimizer=optimizer)
    start, changes = model.weight.item(), []
    for _ in range(4):
        with accelerator.accumulate(model):
            step(torch.ones(1, 1))
        changes.append(start - model.weight.item())
    assert changes == pytest.approx([0, 2, 2, 4])


@pytest.mark.runs_as_python
def test_detr_runs_its_loss_as_python():
    pytest.importorskip("scipy")
    pytest.importorskip("PIL")
    with pytest.warns(RuntimeWarning, match="runs as Python"):
        assert compare("detr").plan.eager_parts
