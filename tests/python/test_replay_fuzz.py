from fuzz.warm import check


def test_warm_random_steps_match_eager_as_their_state_changes():
    outcomes = [check(seed) for seed in range(8)]
    assert [problem for problem, _ in outcomes if problem] == []
    assert sum(step._replays for _, step in outcomes) > 30
