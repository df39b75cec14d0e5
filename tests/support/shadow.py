"""A dispatch mode that lowers and interprets each native ATen call beside eager, and compares the two."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from wholestep import ir, lowering
from wholestep.backends import interpreter
from wholestep.lowering.forms import form_of

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
TOLERANCES |= {real.to_complex(): TOLERANCES[real] for real in (torch.float32, torch.float64)}


def assert_same(actual, expected, context=""):
    """Equal up to rounding, which is measured against the largest finite element too."""
    tolerance = TOLERANCES.get(expected.dtype, 0)
    share = 1 if expected.dtype in ir.HALVES else 0.1  # eager rounds some half types' partial results
    scale = 0
    if tolerance and expected.numel():
        scale = max(expected.detach().abs().nan_to_num(0, 0, 0).max().item(), 1)
    torch.testing.assert_close(
        actual,
        expected,
        rtol=tolerance,
        atol=tolerance * scale * share,
        equal_nan=True,
        msg=lambda message: f"{context}: {message}",
    )


def _pairs(x):
    return torch.view_as_real(x) if x.is_complex() else x


class Lowering:
    """One call as a graph, over copies of its tensors."""

    def __init__(self, op, args, kwargs):
        self.op = op
        self.graph = ir.Graph()
        self.tensors = list({id(x): x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}.values())
        self.buffers = [_pairs(x.detach().clone()) for x in self.tensors]
        inputs = [self.graph.input(slot, x.dtype, x.shape) for slot, x in enumerate(self.buffers)]
        self.values = [
            lowering.operand(value, x.dtype) for value, x in zip(inputs, self.tensors, strict=True)
        ]
        by_id = {id(x): value for x, value in zip(self.tensors, self.values, strict=True)}
        self.args, self.kwargs = tree_map_only(torch.Tensor, lambda x: by_id[id(x)], (args, kwargs))

    def run(self, returned):
        """The results, and the final value of each tensor argument. `returned` gives dtypes and shapes."""
        results = [None if x is None else lowering.Result(x.dtype, tuple(x.shape)) for x in returned]
        lowered = lowering.lower(self.graph, self.op, self.args, self.kwargs, results)
        written = dict(lowered.writes)
        finals = [written[value] if value in written else lowering.stored(value) for value in self.values]
        outputs = [
            list(map(self._output, *pair)) for pair in ((lowered.results, returned), (finals, self.tensors))
        ]
        interpreter.run(self.graph.nodes, self.buffers, self.graph.scalars, None)
        return outputs

    def _output(self, value, like):
        if value is None:
            return None
        attrs = (len(self.buffers), -1, *value.strides)
        self.graph.append("output", value.dtype, value.shape, (value,), attrs)
        self.buffers.append(torch.empty(value.shape, dtype=value.dtype))
        return torch.view_as_complex(self.buffers[-1]) if like.is_complex() else self.buffers[-1]


class Shadow(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.compared = set()  # the tables' entries, those for complex values marked so
        self.delegated = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        is_plain = all(x.layout == torch.strided and x.dtype.to_real() in ir.DTYPES for x in tensors)
        if not lowering.is_native(op) or not is_plain or any(x.is_conj() or x.is_neg() for x in tensors):
            self.delegated.add(str(op))
            return op(*args, **kwargs)
        call = Lowering(op, args, kwargs)
        returned = op(*args, **kwargs)
        expected = [] if returned is None else tree_leaves(returned)
        try:
            results, finals = call.run(expected)
        except ir.Unsupported as reason:
            self.delegated.add(f"{op}: {reason}")
            return returned
        context = f"{op} of {call.args} {call.kwargs}"
        for actual, wanted in zip(results, expected, strict=True):
            if actual is not None:
                assert_same(actual, wanted, context)
        storages = [x.untyped_storage().data_ptr() for x in call.tensors]
        for actual, wanted, storage in zip(finals, call.tensors, storages, strict=True):
            if storages.count(storage) == 1:
                assert_same(actual, wanted.detach(), f"an argument after {context}")
        is_complex = any(x is not None and x.is_complex() for x in tensors + expected)
        self.compared.add("complex " * is_complex + form_of(op).entry)
        return returned
