"""An estimate of the working memory that eager PyTorch needs for the same call."""

from __future__ import annotations

from collections.abc import Iterable

from lastuse.analysis.profile import Estimator
from lastuse.ir.nodes import Block, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes


def eager_bytes(block: Block, operators: Operators, sizes: Sizes, given: Iterable[Var]) -> int:
    """The captured order, with nothing written over anything."""
    estimator = Estimator(operators)
    liveness = estimator.liveness(block, given)
    liveness.overwrites.clear()
    return estimator.profile(liveness, sizes).peak
