"""The choice of the blocks that are streamed."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtquant.blocks.schedule import least_budget, schedule
from trtquant.core.errors import InputError

SIZES = st.lists(st.sampled_from([0, 3, 10, 24]) | st.integers(0, 100), max_size=8)


def cost(sizes, streamed):
    slot = max((sizes[i] for i in streamed), default=0)
    return 2 * slot + sum(n for i, n in enumerate(sizes) if i not in streamed)


@settings(max_examples=150)
@given(SIZES, st.integers(0, 20), st.floats(0, 1.2))
def test_a_schedule_keeps_to_every_budget_that_any_choice_could(sizes, fixed, part):
    everything = range(len(sizes))
    subsets = (s for count in range(len(sizes) + 1) for s in itertools.combinations(everything, count))
    least, total = fixed + min(cost(sizes, subset) for subset in subsets), fixed + sum(sizes)
    assert least_budget(sizes, fixed) == least
    with pytest.raises(InputError, match=f"at least {least} bytes"):
        schedule(sizes, least - 1, fixed)

    for budget in (least, least + int(part * (total - least))):
        chosen = schedule(sizes, budget, fixed)
        assert chosen.gpu_bytes == fixed + cost(sizes, chosen.streamed) <= budget
        assert chosen.slot_bytes == max((sizes[i] for i in chosen.streamed), default=0)
        assert list(chosen.streamed) == sorted({i for i in chosen.streamed if sizes[i]})
        assert bool(chosen.streamed) == (budget < total)


@settings(max_examples=100)
@given(st.integers(3, 80), st.data())
def test_of_equal_blocks_all_that_fit_stay_and_the_rest_are_spread_evenly(count, data):
    budget = data.draw(st.integers(20, 10 * count - 1))
    streamed = schedule([10] * count, budget).streamed
    assert count - len(streamed) == budget // 10 - 2
    gaps = [b - a for a, b in itertools.pairwise((-1, *streamed))]
    assert max(gaps) - min(gaps) <= 1
    assert streamed[-1] == count - 1


def test_blocks_of_two_sizes_share_the_streaming():
    streamed = schedule([24] * 19 + [10] * 38, 500).streamed
    assert sum(i < 19 for i in streamed) == round(len(streamed) / 3)


def test_one_large_block_stays_instead_of_widening_the_slots():
    assert schedule([10] * 6 + [100], 130).streamed == (1, 2, 3, 4, 5)
