"""Indices that change from call to call are data, and not part of the graph."""

import torch
from conformance.harness import raised
from support.eager import agrees

import wholestep


def sample_and_store(data, memory, flags, at):
    batch = data[at : at + 2].tanh()
    memory[at, ...] = batch[None, 0]
    flags[at] = at % 2
    return batch.sum()


@agrees(breaks=0)
def test_places_in_a_buffer_change_on_every_call(jit):
    tensors, step = (
        (torch.randn(9, 3), torch.zeros(9, 3), torch.zeros(9, dtype=torch.uint8)),
        jit(sample_and_store),
    )
    return raised(step, *tensors, 9), [step(*tensors, at) for at in range(5)], tensors


def test_a_place_in_a_buffer_is_not_part_of_the_graph():
    tensors, step = (
        (torch.randn(9, 3), torch.zeros(9, 3), torch.zeros(9)),
        wholestep.compile(sample_and_store),
    )
    for at in [*range(8)] * 2:
        step(*tensors, at)
    assert (wholestep.stats(step).compiles, wholestep.stats(step).graphs) == (1, 1)


def test_a_long_list_of_indices_is_data():
    data, step = torch.randn(40, 2), wholestep.compile(lambda x, rows: x[rows] * 2)
    for _ in range(70):
        rows = torch.randperm(40)[:20].tolist()
        torch.testing.assert_close(step(data, rows), data[rows] * 2)
    assert (wholestep.stats(step).compiles, wholestep.stats(step).graphs) == (1, 1)


@agrees(breaks=0)
def test_an_item_of_an_expanded_tensor_is_assigned(jit):
    @jit
    def step(x):
        x.detach()[0] = 0.1
        twice = x.expand(2, *x.shape)
        twice[0] = twice[-1] * 0.75
        return x

    return [step(torch.randn(2, 130).t()) for _ in range(4)]
