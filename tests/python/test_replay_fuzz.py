import pytest
from fuzz import heap, warm


@pytest.mark.parametrize(("generator", "count"), [(warm, 8), (heap, 200)], ids=["tensors", "heap"])
def test_warm_random_steps_match_eager_as_their_state_changes(generator, count):
    outcomes = [generator.check(seed) for seed in range(count)]
    assert [problem for problem, _ in outcomes if problem] == []
    assert sum(step._replays for _, step in outcomes) > 5 * count
