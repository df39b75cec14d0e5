"""The interpreter's own duties: stores, failures, delegates and memory."""

import weakref

import pytest
import torch

from wholestep import ir
from wholestep.backends import interpreter

FRESH, OVERLAPS = -1, -2
F32 = torch.float32


def store(value, slot, overwrites=FRESH, strides=None):
    attrs = (slot, overwrites, *(strides or value.strides))
    value.graph.append("output", value.dtype, value.shape, (value,), attrs)


def delegated(value, slot=0):
    call = value.graph.append("delegate", torch.bool, (), (value,), (slot, 1))
    return value.graph.append("result", value.dtype, value.shape, (call,), (0,))


def test_inputs_swap_without_new_versions():
    graph = ir.Graph()
    first, second = graph.input(0, F32, (2,)), graph.input(1, F32, (2,))
    store(second, 2, first.id)
    store(first, 3, second.id)
    x, y = torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])
    interpreter.run(graph.nodes, [x, y, x, y], [], None)
    assert (x.tolist(), y.tolist(), x._version, y._version) == ([3, 4], [1, 2], 0, 0)


def test_an_overlapping_store_reads_the_old_values():
    graph = ir.Graph()
    store(graph.input(0, F32, (3,)), 1, OVERLAPS)
    x = torch.arange(4.0)
    interpreter.run(graph.nodes, [x[:3], x[1:]], [], None)
    assert x.tolist() == [0, 0, 1, 2]


def test_outputs_may_be_expanded_or_made_in_inference_mode():
    graph = ir.Graph()
    store(graph.scalar(0.0, F32).expand((2, 3)), 0, strides=(1, 0))
    with torch.inference_mode():
        column = torch.zeros(2, 1)
    interpreter.run(graph.nodes, [column.expand(2, 3)], [1.5], None)
    assert column.tolist() == [[1.5], [1.5]]


def test_the_first_failure_is_raised_and_nothing_is_stored():
    graph = ir.Graph()
    index = graph.input(0, torch.int64, (2,))
    store(index + 1, 1)
    graph.check(index, 0, 3, ir.Failure(IndexError, ""), ignored=-100)
    delegated(index)
    check, call = len(graph.nodes) - 3, len(graph.nodes) - 2
    error, output = ValueError(), torch.zeros(2, dtype=torch.int64)

    def fail(slot, operands):
        raise error

    for indices, expected in (([0, 3], (check, None)), ([2, -100], (call, error))):
        with pytest.raises(interpreter.NodeFailed) as failure:
            interpreter.run(graph.nodes, [torch.tensor(indices), output], [], fail)
        assert (failure.value.node_id, failure.value.cause) == expected
    assert not output.any()


def test_a_value_is_freed_after_its_last_use():
    graph = ir.Graph()
    store(delegated(delegated(delegated(graph.input(0, F32, (2,))))), 1)
    results, alive = [], []

    def double(slot, operands):
        alive.append(sum(result() is not None for result in results))
        doubled = operands[0] * 2
        results.append(weakref.ref(doubled))
        return [doubled]

    output = torch.empty(2)
    interpreter.run(graph.nodes, [torch.ones(2), output], [], double)
    assert (alive, output.tolist()) == ([0, 1, 1], [8, 8])


def test_a_chain_of_writes_spares_what_is_still_read():
    graph = ir.Graph()
    base = graph.input(0, F32, (4,))
    first = base.with_part(graph.full((1,), 7, F32), [0])
    second = graph.place(first, base.narrow(0, 0, 2), 3, [-1])
    store(second.with_part(graph.full((1,), 9, F32), [1]), 1)
    store(first, 2)
    buffers = [torch.arange(4.0), torch.empty(4), torch.empty(4)]
    interpreter.run(graph.nodes, buffers, [], None)
    assert [x.tolist() for x in buffers] == [[0, 1, 2, 3], [7, 9, 1, 0], [7, 1, 2, 3]]


def test_evaluate_reads_only_what_the_value_needs_and_clamps_indices():
    graph = ir.Graph()
    unbound, index = graph.input(0, F32, (2,)), graph.input(5, torch.int64, (2,))
    picked = graph.gather(graph.iota(3).flip(0).cast(F32), 0, index).flat_in(unbound)
    assert interpreter.evaluate(graph.nodes, {5: torch.tensor([-9, 9])}, [], picked.id).tolist() == [2, 0]


def test_a_chain_of_writes_copies_once_although_parts_are_read_between(monkeypatch):
    graph, rows = ir.Graph(), []
    table = graph.input(0, F32, (4, 2))
    for row in range(4):
        rows.append(table.narrow(0, row, 1))
        table = table.with_part(graph.full((1, 2), -1, F32), [row, 0])
    store(graph.concat(rows, 0), 1)
    store(table, 2)
    reused, place = [], interpreter._place
    monkeypatch.setattr(
        interpreter,
        "_place",
        lambda *args, in_place: reused.append(in_place) or place(*args, in_place=in_place),
    )
    buffers = [torch.arange(8.0).view(4, 2), torch.empty(4, 2), torch.empty(4, 2)]
    interpreter.run(graph.nodes, buffers, [], None)
    assert reused == [False, True, True, True]
    assert [x.flatten().tolist() for x in buffers] == [[*range(8)], [*range(8)], [-1] * 8]


def test_a_convolution_is_not_misled_by_the_stride_of_a_size_of_one():
    x = torch.randn(2, 16, 17, 17).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(16 * 56).as_strided((16, 8, 7, 1), (56, 1, 8, 0))
    found = interpreter.KERNELS["conv"](F32, x.shape, (7, 1, 3, 1, 1, 1, 0, 1, 2), x, weight)
    expected = torch.conv2d(x.double(), weight.double(), padding=(3, 0), groups=2)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-4)
