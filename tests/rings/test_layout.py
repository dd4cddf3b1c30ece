from datetime import timedelta

import numpy as np
import pytest

from rankwise.distributed.messages import name_ranks
from rankwise.distributed.rings import Ring, RingLayoutError
from rankwise.distributed.rings.layout import check_data_ring, groups_of, parse_layout


def lists(value, nodes="aaaa"):
    return groups_of(parse_layout({1: value}, len(nodes))[1], nodes)


def test_every_form_of_a_ring():
    assert lists(Ring()) == lists(None) == lists(range(4)) == ((0, 1, 2, 3),)
    assert lists([2, 0, 1]) == lists(np.array([2, 0, 1])) == lists({"ranks": (2, 0, 1)}) == ((2, 0, 1),)
    assert lists([[3, 0], [1, 2]]) == ((3, 0), (1, 2))


def test_node_helpers_follow_the_nodes_not_the_rank_numbers():
    assert lists(Ring.within_nodes(), "ababa") == ((0, 2, 4), (1, 3))
    assert lists(Ring.across_nodes(), "ababa") == ((0, 1), (2, 3), (4,))


def test_spellings_of_one_layout_compare_equal():
    first = parse_layout({"2": {"timeout": 90, "backend": "GLOO"}, 1: [[0, 1]]}, 2)
    assert first == parse_layout({1: Ring(), 2: Ring(backend="gloo", timeout=timedelta(seconds=90))}, 2)
    assert list(first) == [1, 2]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({1: [0, 1, 0]}, "ring 1.*repeats rank 0"),
        ({1: [[0, 1], [1, 2]]}, "ring 1.*repeats rank 1"),
        ({7: [0, 4]}, "ring 7: rank 4 is out of range"),
        ({1: [-1]}, "rank -1 is out of range"),
        ({1: []}, "does not give ranks"),
        ({1: {0, 1}}, "does not give ranks in an order"),
        ({1: "nodes"}, "within_nodes"),
        ({1: [0, [1]]}, r"\[1\] is not a rank"),
        ({1: [0.0]}, "0.0 is not a rank"),
        ({1: [True]}, "True is not a rank"),
        ({1: Ring(timeout=0)}, "timeout=0 must be"),
        ({1: Ring(timeout=float("nan"))}, "timeout=nan must be"),
        ({1: Ring(backend=3)}, "backend=3 must be"),
        ({1: {"rank": [0]}}, "no option 'rank'"),
        ({0: [1, 0]}, "ring 0 is already in use: it is always the whole world"),
        ([(1, [0]), (1, [1])], "ring 1 is already in use"),
        ({1: [0], "1": [1]}, "ring 1 is already in use"),
        ({"data": [0]}, "'data' is not valid"),
        ([0, 1], "maps ring ids to rings"),
    ],
)
def test_bad_layouts(layout, message):
    with pytest.raises(RingLayoutError, match=message):
        parse_layout(layout, 4, taken=[0])


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({}, "not in the layout"),
        ({1: ((0, 1),)}, "leaves out rank 2"),
        ({1: ((0, 1), (2,))}, "different sizes"),
    ],
)
def test_bad_data_rings(groups, message):
    with pytest.raises(RingLayoutError, match=message):
        check_data_ring(1, groups, 3)


def test_long_runs_of_ranks_are_abridged():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([0, 2, 3, *range(8, 64)]) == "ranks 0, 2, 3, 8-63"
