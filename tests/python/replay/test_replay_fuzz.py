"""Short runs of the generators in tests/fuzz that change Python's state between warm calls."""

import random

import pytest
from fuzz import heap, operands, regions, warm


@pytest.mark.parametrize(("generator", "count"), [(warm, 8), (heap, 200)], ids=["tensors", "heap"])
def test_warm_random_steps_match_eager_as_their_state_changes(generator, count):
    outcomes = [generator.check(seed) for seed in range(count)]
    assert [problem for problem, _ in outcomes if problem] == []
    assert sum(step._replays for _, step in outcomes) > 5 * count


def test_no_function_gives_a_stale_result():
    outcomes = list(map(operands.check, random.Random(0).sample(list(operands.sources()), 600)))
    assert [problem for problem, _ in outcomes if problem] == []
    assert sum(was_replayed for _, was_replayed in outcomes) > 10


@pytest.mark.parametrize(
    ("check", "count"), [(regions.check_tensors, 25), (regions.check_heap, 100)], ids=["tensors", "heap"]
)
def test_regions_match_eager_as_their_state_changes(check, count):
    outcomes = list(map(check, range(count)))
    assert [problem for problem, _ in outcomes if problem] == []
    assert sum(replayed for _, replayed in outcomes) > 2 * count
