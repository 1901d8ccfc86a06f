"""Of a table that is computed or patched, only the rows that a lookup reads are made."""

import pytest
import torch
from checks import check, check_training
from torch import nn
from torch.nn import functional as F

import lastuse

ROWS, WIDTH = 4096, 128
BUDGET = ROWS * WIDTH  # a quarter of the table
NEW = torch.tensor([7, 4095, 2, 100])

TABLES = {
    "copied": lambda table, patch: table.index_copy(0, NEW, patch),
    "added twice": lambda table, patch: table.index_add(0, NEW.clamp(max=7), patch, alpha=2),
    "put": lambda table, patch: table.index_put((NEW - ROWS,), patch),
    "filled from the end": lambda table, patch: table.index_add(0, NEW, patch).index_fill(0, -NEW[::2], 2.0),
    "filled": lambda table, patch: table.index_copy(0, NEW, patch).index_fill(0, NEW[:1] + 1, 2.0) * 3,
}
LOOKUPS = {
    "embedding": lambda table, ids: F.embedding(ids, table),
    "with padding": lambda table, ids: F.embedding(ids.int(), table, padding_idx=2, scale_grad_by_freq=True),
    "index": lambda table, ids: table[ids - ROWS],
    "index_select": lambda table, ids: table.index_select(0, ids.flatten()),
}


class Patched(nn.Module):
    def __init__(self, make, look_up=LOOKUPS["embedding"]):
        super().__init__()
        self.register_buffer("table", torch.randn(ROWS, WIDTH))
        self.patch, self.make, self.look_up = nn.Parameter(torch.randn(4, WIDTH)), make, look_up

    def forward(self, ids):
        return self.look_up(self.make(self.table, self.patch), ids).sin().sum()


def some_ids(count=8):
    return [
        torch.stack([torch.randint(ROWS, (count,)), torch.tensor([7, 7, 2, 4095, 8, 0, 2, 3] * 2)[:count]])
    ]


@pytest.mark.parametrize("look_up", LOOKUPS)
@pytest.mark.parametrize("make", TABLES)
def test_a_lookup_makes_only_its_rows(make, look_up):
    model = Patched(TABLES[make], LOOKUPS[look_up])
    check(model, some_ids, 1e-5, calls=1, budget=BUDGET)
    check_training(model, some_ids, calls=1, budget=BUDGET)


def test_a_lookup_goes_through_a_product():
    check(Patched(lambda table, patch: table + table[:, :4] @ patch), some_ids, 1e-5, budget=BUDGET // 8)


def test_the_number_of_rows_may_vary():
    counts = iter([12, 12, 5, 5, 9, 9])
    check(Patched(TABLES["copied"]), lambda: some_ids(next(counts)), 1e-5, budget=BUDGET, dynamic=True)


@pytest.mark.parametrize("row", [-1, ROWS])
def test_a_row_outside_the_table_is_still_an_error(row):
    with pytest.raises(IndexError):
        lastuse.compile(Patched(TABLES["copied"]).eval(), budget=BUDGET)(torch.tensor([3, row]))


def changed_meanwhile(table, ids):
    scaled = table * 2
    table.add_(1)
    return scaled[ids]


def changed_itself(table, ids):
    scaled = table * 2
    scaled[:9:2].zero_()
    return scaled[ids]


@pytest.mark.parametrize(
    "function",
    [
        changed_meanwhile,
        changed_itself,
        lambda table, ids: table.tril()[ids],
        lambda table, ids: table.softmax(0)[ids],
        lambda table, ids: (table - table.mean(0))[ids],
        lambda table, ids: (table * 2).T[:, ids],
        lambda table, ids: ((scaled := table * 2)[ids], scaled),
    ],
)
def test_rows_that_depend_on_their_place_or_time_are_eagers(function):
    check(function, lambda: [torch.randn(ROWS, WIDTH), *some_ids()], 1e-5, calls=1)


def test_each_row_of_a_grouped_product_keeps_its_own_group():
    def inputs():
        ends = torch.tensor([1000, 2000, 3000, ROWS], dtype=torch.int32)
        return [torch.randn(ROWS, WIDTH), torch.randn(4, WIDTH, WIDTH), ends, *some_ids()]

    check(lambda rows, experts, ends, ids: torch._grouped_mm(rows, experts, ends)[ids], inputs, 1e-5, calls=1)
