"""Holds the arithmetic on strides and address ranges to sets of addresses, for every small case."""

from itertools import permutations, product

import pytest
import torch

from thunder_fuser.indexing import strides as s

SHAPES = [shape for rank in range(4) for shape in product(range(4), repeat=rank)]
RANGES = list(product(range(-2, 3), range(4)))


def offsets(shape, strides):
    return [
        sum(at * stride for at, stride in zip(index, strides, strict=True)) for index in product(*map(range, shape))
    ]


def addresses(start, size):
    return set(range(start, start + size))


def test_span_and_self_overlap():
    for shape in SHAPES:
        for strides in product((0, 1, 2, 3, 6), repeat=len(shape)):
            found = offsets(shape, strides)
            assert s.span(shape, strides) == max(found, default=-1) + 1
            if len(set(found)) < len(found):
                assert s.may_overlap_itself(shape, strides)
            if len(found) < 2:
                assert not s.may_overlap_itself(shape, strides)


def test_dense_tensors_and_their_slices_do_not_overlap_themselves():
    for shape in SHAPES:
        for order in permutations(range(len(shape))):
            strides = s.dense_strides(shape, order)
            assert sorted(offsets(shape, strides)) == list(range(torch.Size(shape).numel()))
            sliced = torch.empty_strided(shape, strides)[(slice(None, None, 2),) * len(shape)]
            assert not s.may_overlap_itself(shape, strides)
            assert not s.may_overlap_itself(sliced.shape, sliced.stride())


@pytest.mark.parametrize("shape", [(0, 2), (1, 2), (2, 3), (1, 1)])
def test_layouts_are_the_same_if_their_offsets_are(shape):
    for a, b in product(product(range(3), repeat=2), repeat=2):
        assert s.same_layout(shape, a, b) == (offsets(shape, a) == offsets(shape, b))


def test_ranges_meet_if_they_share_an_address():
    for a, b in product(RANGES, repeat=2):
        assert s.ranges_meet(*a, *b) == bool(addresses(*a) & addresses(*b))


def test_runs_are_the_connected_ranges():
    for ranges in product(RANGES, repeat=3):
        sets = [addresses(*each) for each in ranges]
        neighbours = [{other for other in range(3) if own & sets[other]} for own in sets]
        connected = {frozenset().union(*(neighbours[other] for other in near)) for near in neighbours if near}
        labelled = [(*each, label) for label, each in enumerate(ranges)]
        runs = s.overlapping_runs(labelled)
        assert sorted(map(sorted, runs)) == sorted(map(sorted, connected))
        starts = [ranges[label][0] for run in runs for label in run]
        assert starts == sorted(starts)
        assert s.overlapping(labelled) == {label for label, near in enumerate(neighbours) if len(near) > 1}
