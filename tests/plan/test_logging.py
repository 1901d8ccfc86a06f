"""Planning says what it does through `logging`, and does no work for a log that nobody reads."""

import logging
import re

import pytest
import torch
from torch import nn

import lastuse
from lastuse.errors import ProgramError
from lastuse.ir.parser import parse_function
from lastuse.ops.table import TorchOperators
from lastuse.passes import stage
from lastuse.passes.pipeline import CANONICALISE, FINISH, PREPARE
from lastuse.passes.stage import Pass, PassContext, Stage


def log_of_planning(caplog, level):
    model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 4)).eval()
    with caplog.at_level(level, "lastuse"), torch.no_grad():
        lastuse.compile(model, budget="128KiB")(torch.randn(512, 8))
    return "\n".join(caplog.messages)


@pytest.mark.parametrize("level", [logging.WARNING, logging.INFO])
def test_only_debug_prints_and_checks(caplog, monkeypatch, level):
    monkeypatch.setattr(stage, "function_text", None)
    monkeypatch.setattr(stage, "check", None)
    assert bool(log_of_planning(caplog, level)) == (level == logging.INFO)


def test_info_has_the_time_of_each_stage_and_the_attempts(caplog):
    text = log_of_planning(caplog, logging.INFO)
    for name in ("canonicalise", "as_eager", "prepare", "search", "finish", "trace", "layout", "verify"):
        assert re.search(rf"^{name}: [\d.]+ ms", text, re.MULTILINE), name
    assert "attempt 1: limit 131072, modelled " in text


def test_debug_has_the_program_after_each_pass(caplog):
    text = log_of_planning(caplog, logging.DEBUG)
    for table in (CANONICALISE, PREPARE, FINISH):
        for step in table.passes:
            assert f"after {table.name}/{step.name}:\ndef @main(" in text


def test_debug_names_the_pass_that_breaks_the_program(caplog):
    text = "def @main(%x: Tensor[(2,), float32]) { let %y: Tensor[(2,), float32] = aten.neg.default(%x); %y }"
    broken = Stage("test", (Pass("lose_all", lambda block, _: block.with_ops([])),))
    with caplog.at_level(logging.DEBUG, "lastuse"), pytest.raises(ProgramError, match="test/lose_all: %y"):
        broken.run(parse_function(text).body, PassContext(TorchOperators(measure=False)))


def test_a_correction_that_leaves_no_plan_gives_way_to_a_lower_limit(monkeypatch, caplog):
    monkeypatch.setenv("LASTUSE_PLAN_CACHE", "0")
    monkeypatch.setattr("lastuse.ops.table.scratch", lambda *_: 0)
    monkeypatch.setattr(TorchOperators, "scratch", lambda self, *_: len(self._surprises) << 40)
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 1, 3)).eval()
    images = torch.randn(64, 8, 32, 32)
    with caplog.at_level(logging.INFO, "lastuse.plan"):
        fast = lastuse.compile(model, images, budget="4MiB")
    attempts = [message for message in caplog.messages if message.startswith("attempt")]
    assert "corrected" in attempts[0] and "nothing found" in attempts[1]
    assert any("fits" in message for message in attempts[2:])
    torch.testing.assert_close(fast(images), model(images))
