"""Rows that a mask selects stay where they are only if no call depends on their positions."""

import pytest
import torch
from checks import check

ROWS, WIDTH = 256, 32
EXPERTS = torch.randn(2, WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))
ENDS = torch.tensor([40, ROWS // 2], dtype=torch.int32)


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows.tril().sum(0),
        lambda rows: rows.triu(-50).sum(0),
        lambda rows: torch._grouped_mm(rows, EXPERTS, ENDS).sum(0),
    ],
)
def test_selected_rows_count_from_the_first_that_is_selected(function):
    def inputs():
        return [torch.randn(ROWS, WIDTH), torch.randperm(ROWS) < ROWS // 2]

    check(lambda data, mask: function((data * 2)[mask]), inputs, 1e-5, calls=1)
