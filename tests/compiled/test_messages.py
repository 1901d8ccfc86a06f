"""Errors and warnings name the line at fault, and give only advice that their reader can follow."""

import importlib
import warnings

import hf_support
import pytest
import torch
from torch import nn

import lastuse
from lastuse.errors import BudgetError
from lastuse.plan.room import Room, plan_in_room

MIB = 1 << 20
LIBRARY = """
def call(model, *args):
    return model(*args)
"""


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


class Counting(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.calls = []

    def forward(self, x):
        self.calls.append(1)
        return super().forward(x)


class Holding(nn.Sequential):
    def forward(self, x):
        held = torch.ones(MIB) * x.sum().item()
        return self[0](x) if held[0] > 0 else x


def test_whole_is_named_only_to_a_user_who_gave_it():
    with pytest.raises(lastuse.CaptureError, match=r"(?s)torch\.where.*Without whole=True"):
        lastuse.compile(Branching(2, 2).eval(), torch.ones(2), whole=True)
    with pytest.raises(lastuse.CaptureError, match="works in eager") as caught:
        lastuse.compile(nn.Linear(2, 2).eval())(torch.ones(3))
    assert "whole" not in str(caught.value)


@pytest.mark.runs_as_python
def test_a_library_that_only_passes_the_call_on_is_not_blamed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "go_between.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    fast = lastuse.compile(Counting(2, 2).eval())
    with pytest.warns(RuntimeWarning, match="cannot capture") as caught:
        importlib.import_module("go_between").call(fast, torch.ones(2))
    assert caught[0].filename == __file__
    assert fast.plan.eager_parts[0].startswith(__file__)


@pytest.mark.runs_as_python
def test_a_budget_that_python_has_used_up_is_not_shown_as_negative():
    fast = lastuse.compile(Holding(nn.Linear(2, 2)).eval(), budget="1MiB")
    with pytest.raises(BudgetError, match=r"what ran before it holds 4\.0 MiB") as caught:
        fast(torch.ones(2))
    assert " -" not in str(caught.value) and f"budget={caught.value.smallest}" in str(caught.value)


@torch.no_grad()
def test_a_cache_that_is_too_large_for_a_budget_is_told_of_the_limit():
    lastuse.apply(model := hf_support.llama(), budget="16KiB")
    with pytest.raises(BudgetError, match=r"results alone take .* memory= .* caches"):
        model(**hf_support.prompts(1, 200), logits_to_keep=1)


def test_a_process_that_shrinks_while_it_plans_is_not_refused():
    class Made:
        slowdown, peak_bytes = 1.0, 10 * MIB
        layout = property(lambda self: self)

    def make(budget, search_bytes):
        if budget < Made.peak_bytes:
            raise BudgetError("no plan fits", Made.peak_bytes)
        return Made()

    held = iter([480 * MIB, 380 * MIB, 380 * MIB])
    assert plan_in_room(make, None, lambda: Room(483 * MIB, next(held))).peak_bytes == 10 * MIB


@pytest.mark.runs_as_python
@pytest.mark.filterwarnings("ignore:lastuse cannot capture")
def test_after_generate_the_plan_lists_what_ran_as_python_in_the_prompt():
    def look_at_a_prompt(module, args):
        if args[0].shape[1] > 1 and args[0].sum() == 0:
            return (args[0] + 1,)
        return None

    model = hf_support.llama()
    model.model.embed_tokens.register_forward_pre_hook(look_at_a_prompt)
    fast = lastuse.apply(model)
    model.generate(**hf_support.prompts(1, 9), max_new_tokens=3)
    assert fast.plan.eager_parts and all(part.startswith(__file__) for part in fast.plan.eager_parts)
    model(**hf_support.prompts(1, 1), use_cache=False)
    assert not fast.plan.eager_parts


def test_saving_after_generate_says_what_the_file_holds(tmp_path):
    fast = lastuse.apply(model := hf_support.llama())
    for length in (5, 600):
        model(**hf_support.prompts(1, length), use_cache=False)
    with warnings.catch_warnings(action="error"):
        fast.save(tmp_path / "prompt.lastuse")
    model.generate(**hf_support.prompts(1, 9), max_new_tokens=3)
    with pytest.warns(RuntimeWarning, match="the step for one token"):
        fast.save(tmp_path / "token.lastuse")
