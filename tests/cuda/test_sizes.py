"""Steps on a GPU whose sizes change from call to call."""

import random

import pytest
from training import CONVOLUTION, Training, assert_is_one_graph, attention, compare, counting, without_waiting

import wholestep


def vary(lengths):
    def script(training):
        sizes = random.Random(0)
        for _ in range(40):
            training.losses.append(
                training.step(*training.batch(sizes.randint(5, 30), sizes.choice(lengths)))
            )

    return script


@pytest.mark.parametrize(
    ("options", "lengths"),
    [({}, [16]), (CONVOLUTION, [16]), (attention(dropout_p=0.3), range(12, 40, 2))],
    ids=["products", "convolution", "attention"],
)
def test_one_program_serves_every_size(options, lengths):
    training = compare(vary(lengths), 2e-3, **options)
    training.step(*training.batch(14, 16))
    batch, before = training.batch(13, 16), wholestep.stats(training.step)
    with without_waiting(), counting(kernels=..., compiles=0):
        training.step(*batch)
    stats = wholestep.stats(training.step)
    assert stats.compiles == 1 and not stats.breaks and stats.replays > before.replays
    assert "Sizes that vary" in str(wholestep.explain(training.step))


def test_a_size_that_keeps_coming_gets_a_graph():
    training = Training(wholestep.compile)
    vary([16])(training)
    assert_is_one_graph(training.run(280))
