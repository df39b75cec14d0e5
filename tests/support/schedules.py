"""Gets a step compiled, and looks at how it was scheduled."""

import wholestep


def built(function, *args):
    """A step that has been compiled as one native graph."""
    step = wholestep.compile(function, fullgraph=True)
    for _ in range(3):
        step(*args)
    stats = wholestep.stats(step)
    assert stats.compiles
    assert not stats.delegated
    return step


def loops_of(step):
    (graph,) = wholestep.explain(step)._report.graphs
    return [loop for kernel in graph.schedule.kernels for loop in kernel.loops]


def fusions_of(step):
    return {name for loop in loops_of(step) for name in loop.fusions}
