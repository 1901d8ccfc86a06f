"""The files in `pickles/` were written by a release and must never be written again: users have such files.

`write_files.py` says what each holds. A `.pickle` is from `pickle.dumps`, and a `.pt` from `torch.save`.
"""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from checks import assert_same, assert_same_gradients
from memory_support import on_linux
from released_models import llama, mlp, tokens, wave

FOLDER = Path(__file__).with_name("pickles")
BUDGET = 64 << 10
X = wave(64, 4)


def opened(name):
    path = FOLDER / name
    return torch.load(path, weights_only=False) if path.suffix == ".pt" else pickle.loads(path.read_bytes())


def with_copies(model):
    """What was opened can be copied and pickled in its turn."""
    return model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))


def plan_of(model):
    """Of a compiled model, or of one that `apply` has changed."""
    return model.plan if hasattr(model, "plan") else model.forward.group.plan


def limited(name, *others):
    return pytest.param(name, *others, marks=on_linux)


@pytest.mark.parametrize(
    ("name", "budget"),
    [
        ("compiled.pickle", BUDGET),
        ("compiled.pt", BUDGET),
        ("compiled_frozen.pickle", None),
        ("applied.pickle", BUDGET),
        ("applied.pt", BUDGET),
        ("applied_copy.pickle", BUDGET),
        ("applied_result.pickle", BUDGET),
        ("applied_own_forward.pickle", None),
        ("loaded.pickle", BUDGET),
        ("loaded.pt", BUDGET),
        limited("compiled_memory.pickle", None),
        limited("applied_memory.pickle", None),
        limited("applied_memory.pt", None),
        limited("loaded_memory.pickle", None),
    ],
)
def test_a_model_runs_planned_with_its_weights_and_its_budget(name, budget):
    for model in with_copies(opened(name)):
        with torch.no_grad():
            assert_same(model(X), mlp()(X), 1e-5)
        assert_same(dict(model.state_dict()), dict(mlp().state_dict()))
        assert plan_of(model).peak_bytes
        assert budget is None or plan_of(model).budget == budget


@pytest.mark.parametrize("name", ["compiled_train.pickle", "applied_train.pickle", "applied_train.pt"])
def test_a_model_that_was_trained_planned_still_is(name):
    reference = mlp()
    reference(X).square().sum().backward()
    for model in with_copies(opened(name)):
        model(X).square().sum().backward()
        assert_same_gradients(model, reference, 1e-5)
        assert plan_of(model).breakdown["gradients"]


@on_linux
def test_a_model_and_its_optimizer_that_were_in_scratch_files_go_on_training():
    (model, optimizer), reference, x = opened("scratch.pt"), mlp(128), wave(1, 128)
    eager = torch.optim.SGD(reference.parameters(), lr=0, momentum=0.9)
    reference(x).sum().backward()
    eager.step()
    for each, its_optimizer in ((model, optimizer), (reference, eager)):
        its_optimizer.zero_grad()
        its_optimizer.param_groups[0]["lr"] = 0.1
        each(x).sum().backward()
        its_optimizer.step()
    assert_same(model.state_dict(), reference.state_dict(), 1e-5)
    assert plan_of(model).breakdown["gradients"]


@on_linux
@pytest.mark.skipif(
    not transformers.__version__.startswith("5.27."), reason="it holds objects of another transformers"
)
def test_a_model_from_from_pretrained_generates_without_its_checkpoint():
    model, options = opened("pretrained.pickle"), {"max_new_tokens": 3, "do_sample": False}
    assert_same(model.state_dict(), llama().state_dict())
    assert_same(model.generate(tokens(5), **options), llama().generate(tokens(5), **options))
    assert plan_of(model).peak_bytes


def test_mapped_weights_are_whole_without_their_checkpoint():
    assert_same(opened("mapped.pickle").state_dict(), mlp().state_dict())


def test_a_function_a_part_of_a_model_and_a_pipeline_run_planned():
    function, outer = opened("compiled_function.pickle"), opened("compiled_part.pickle")
    pipeline = opened("applied_pipeline.pickle").pipeline
    with torch.no_grad():
        assert_same([function(X), outer(X), pipeline.model(X)], [X.sin(), mlp()(X), mlp()(X)], 1e-5)
    assert all(plan_of(item).peak_bytes for item in (function, outer[0], pipeline.model))


def test_the_options_come_back():
    compiled = opened("compiled.pickle")
    compiled(X)
    assert_same(compiled.kept, {"1": mlp()[:2](X).detach()}, 1e-5)


@on_linux
def test_the_limit_comes_back():
    assert opened("compiled_memory.pickle").forward.group.settings.memory == 16 << 30
    assert opened("applied_memory.pickle").forward.group.settings.memory == "auto"
