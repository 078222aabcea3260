import pytest

from bwgen.measure.timing import MOST_SETS, Effort, compare, rotation


def costing(card, seconds, seen=None):
    def side(x):
        card.clock += seconds
        if seen is not None:
            seen.add(x)

    return side


def test_the_inputs_in_rotation_exceed_l2_four_times(card):
    counts = [len(rotation(card, lambda size=size: size, int)) for size in (5000, 4000, 300, 1)]
    assert counts == [1, 2, 14, MOST_SETS]


def test_a_time_is_that_of_one_call_and_every_set_is_used(card):
    seen = set()
    sides = {"ours": costing(card, 1e-5, seen), "peer": costing(card, 3e-5)}
    timings = compare(card, sides, [{"x": x} for x in range(7)])
    assert seen == set(range(7))
    assert len(timings.rounds["ours"]) >= 20
    assert (timings.seconds("ours"), timings.ratio("peer", "ours")) == pytest.approx((1e-5, 3))


def test_a_card_that_keeps_slowing_favours_neither_side(card):
    card.slowdown = 1.01
    sides = {"ours": costing(card, 1e-4), "peer": costing(card, 1e-4)}
    timings = compare(card, sides, [{"x": 0}], Effort(rounds=20))
    assert max(timings.rounds["ours"]) > 1.4 * min(timings.rounds["ours"])
    assert timings.ratio("peer", "ours") == pytest.approx(1, abs=1e-3)
