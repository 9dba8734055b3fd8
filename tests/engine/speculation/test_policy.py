"""The n-gram lookup, and the choice of a draft's length and rows."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.engine.backends.batch import Draft
from kogtune.engine.speculation.lengths import NEVER, Acceptance, DraftCost
from kogtune.engine.speculation.ngram import NgramDrafter, look_up
from kogtune.engine.speculation.speculator import deal_rows


def by_brute_force(tokens, count):
    for length in range(16, 0, -1):
        starts = [at for at in range(len(tokens) - 1, length - 1, -1) if tokens[at - length : at] == tokens[-length:]]
        if following := [tokens[start] for start in starts]:
            start = starts[following.index(max(following, key=following.count))]
            return Draft((tokens[start:] * count)[:count], length)
    return Draft()


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 3), st.integers(1, 7))
def test_the_draft_follows_the_longest_match_then_the_most_frequent_then_the_latest(tokens, repeats, count):
    assert look_up(np.array(tokens * repeats, np.int32), count) == by_brute_force(tokens * repeats, count)


@given(st.lists(st.integers(0, 7), min_size=1, max_size=8))
def test_spare_rows_are_dealt_evenly_and_none_is_left_that_is_wanted(wanted):
    rows = deal_rows(wanted, spare := 8 - len(wanted))
    assert sum(rows) == min(spare, sum(wanted))
    assert all(got == most or max(rows) - 1 <= got < most for got, most in zip(rows, wanted, strict=True))


def test_drafts_get_shorter_as_rows_cost_more_or_are_rejected_and_recover_with_time():
    acceptance = Acceptance(NgramDrafter().prior)
    lengths = [acceptance.best_length(4, 7, cost) for cost in (0.002, 0.1, 0.3, 0.7)]
    assert lengths == sorted(set(lengths), reverse=True)
    assert (lengths[0], lengths[-1]) == (7, 0)
    for _ in range(50):
        acceptance.record(Draft([1, 2, 3], match=4), accepted=0)
    assert (acceptance.best_length(4, 7, 0.3), acceptance.best_length(5, 7, 0.3) > 0) == (0, True)
    acceptance.age(1000)
    assert acceptance.best_length(4, 7, 0.3) == lengths[2]


def test_a_later_row_needs_a_longer_match():
    least = Acceptance(NgramDrafter().prior).least_matches(7, 0.2)
    assert least == sorted(least)
    assert (least[0], least[-1]) == (1, NEVER)


def test_a_rows_cost_is_the_median_against_plain_steps_of_the_same_batch():
    cost = DraftCost(SimpleNamespace(experts=None))
    assumed = cost.value
    assert DraftCost(SimpleNamespace(experts=128)).value > assumed
    cost.record(2, 0, 0.010)
    for _ in range(9):
        cost.record(1, 4, 0.5)
    assert cost.value == assumed
    for drafted, seconds in [(1, 0.012), (4, 0.018), (2, 0.014), (7, 0.024), (1, 9.0), (3, 0.016)]:
        cost.record(2, drafted, seconds)
    assert cost.value == pytest.approx(0.2)
    for _ in range(5000):
        cost.record(2, 0, 0.010)
    assert cost.value == assumed
