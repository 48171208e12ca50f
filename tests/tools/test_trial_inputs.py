"""The data that a repro makes up suits its scatters. Nothing is compiled."""

import pytest
import torch

from thunder_fuser.diagnostics.trial_inputs import first_arguments
from thunder_fuser.repro import Input, Repro
from thunder_fuser.scheduling.target import H100

from .support import dense, graph_of


def made_up(function, *inputs):
    graph = graph_of(function, *inputs)
    return first_arguments(Repro(graph, args=inputs, target=H100), torch.device("cpu"))


def index(*shape, values=None):
    return dense(*shape, dtype=torch.int64, values=values)


def set_rows(g, base, values, rows):
    index = g.broadcast(rows, shape=values.shape, axes=(0,))
    return g.scatter(base, values, index, axes=(0,), combine="set", ordered=False)


@pytest.mark.parametrize("values", [None, [range(50)], [0, range(5, 40), 49]])
def test_rows_that_are_set_are_distinct_and_reach_both_ends(values):
    *_, rows = made_up(set_rows, dense(50, 4), dense(37, 4), index(37, values=values))
    assert len(rows.unique()) == 37 and (rows.min(), rows.max()) == (0, 49)
    assert len(values or ()) < 3 or set(rows.tolist()) == {0, *range(5, 40), 49}


@pytest.mark.parametrize("axis", [0, 1])
def test_an_index_for_each_element_is_distinct_along_its_axis(axis):
    def function(g, base, values, index):
        return g.scatter(base, values, index, axes=(axis,), combine="set", ordered=False)

    *_, made = made_up(function, dense(9, 9), dense(8, 8), index(8, 8, values=[range(9)]))
    assert made.sort(axis).values.diff(dim=axis).all()


def test_more_values_than_positions_collide():
    *_, rows = made_up(set_rows, dense(5, 4), dense(37, 4), index(37))
    assert set(rows.tolist()) <= set(range(5))


def test_a_recorded_index_out_of_range_stays_so():
    *_, rows = made_up(set_rows, dense(50, 4), dense(9, 4), index(9, values=[range(50), 77]))
    assert rows.max() == 77


@pytest.mark.parametrize("values", [None, [range(30)]])
def test_a_computed_index_is_kept_in_range(values):
    def function(g, base, values, lengths):
        return g.scatter(base, values, g.cumsum(lengths, axis=0), axes=(0,), combine="add", ordered=False)

    *_, lengths = made_up(function, dense(40), dense(12), index(12, values=values))
    assert lengths.min() >= 0 and lengths.sum() < 40


def test_float8_data_is_finite_and_varied():
    (x,) = made_up(lambda g, x: g.cast(x, dtype=torch.float32), Input((64,), (2,), torch.float8_e4m3fn))
    assert x.float().isfinite().all() and len(x.float().unique()) > 16
