"""Each rule against its ATen operator, through the interpreter. test_operators.py tests the derivatives."""

from functools import cache

import pytest
import torch
from support.operator_samples import (
    FAMILIES,
    complex_samples,
    edge_samples,
    foreach_samples,
    other_samples,
    pytorch_samples,
)
from support.shadow import Lowering, Shadow
from torch.utils._pytree import tree_leaves, tree_map_only

from wholestep import ir, lowering
from wholestep.backends import interpreter
from wholestep.lowering.complex_rules import COMPLEX_RULES
from wholestep.lowering.table import RULES

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")

OTHERS = {"foreach": foreach_samples, "other": other_samples, "edges": edge_samples, "mixed": complex_samples}
GROUPS = [
    *(
        (family, dtype)
        for family in FAMILIES
        for dtype in ("float32", "int64", "bool", "bfloat16", "complex64")
        if family not in ("convolution", "volumes") or dtype != "int64"
    ),
    *((group, dtype) for group in ("foreach", "other", "edges") for dtype in ("float32", "float64")),
    ("mixed", "complex128"),
]


def run_every_form(sample):
    returned = sample.function(*sample.args, **sample.kwargs)
    results = [x for x in tree_leaves(returned) if torch.is_tensor(x)]
    if sample.orders and (differentiable := [x for x in results if x.requires_grad]):
        torch.autograd.backward(differentiable, [torch.rand_like(x) for x in differentiable])
    targets = tree_leaves(sample.args[0])
    if sample.in_place and all(map(torch.is_tensor, targets)) and layouts(targets) == layouts(results):
        with torch.no_grad():
            copy = tree_map_only(torch.Tensor, torch.clone, sample.args[0])
            sample.in_place(copy, *sample.args[1:], **sample.kwargs)


def layouts(tensors):
    return [(x.dtype, x.shape) for x in tensors]


@cache
def compared_entries(group, dtype_name):
    dtype = getattr(torch, dtype_name)
    count = 12 if dtype == torch.float32 else 3
    samples = list(OTHERS[group](dtype) if group in OTHERS else pytorch_samples(group, dtype, count))
    with Shadow() as shadow:
        for sample in samples:
            run_every_form(sample)
    return shadow.compared


@pytest.mark.parametrize(("group", "dtype"), GROUPS)
def test_rules_give_eagers_results(group, dtype):
    assert compared_entries(group, dtype) or dtype != "float32"


def test_every_rule_is_compared_with_eager():
    compared = set().union(*(compared_entries(*group) for group in GROUPS))
    installed = {name for name in RULES if hasattr(torch.ops.aten, name.partition(".")[0])}
    only_on_a_gpu = {"_fused_rms_norm", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"}  # see tests/cuda
    assert sorted(installed - compared - only_on_a_gpu) == []
    assert sorted({f"complex {name}" for name in COMPLEX_RULES} - compared) == []
    assert RULES.keys() - installed <= {"_foreach_clone"}  # which torch 2.11 lacks


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.add(x, x, alpha=2, out=torch.empty(2, 3, dtype=torch.float64)),
        lambda x: torch.max(x, 1, out=(torch.empty(2), torch.empty(2, dtype=torch.int64))),
        lambda x: torch.sum(x, 0, out=torch.empty(3)),
        lambda x: torch.cat([x, x], out=torch.empty(4, 3)),
        lambda x: torch.ones(2, 3, out=x),
        lambda x: x.add_(x.double()),
        lambda x: x.gt_(0),
        lambda x: torch._foreach_add_([x, x], [x, x]),
    ],
)
def test_out_and_in_place_forms_derive_from_the_rule(call):
    x = torch.linspace(-1, 1, 6).reshape(2, 3)
    with Shadow() as shadow:
        call(x)
    assert shadow.compared
    assert shadow.delegated <= {"aten.empty.memory_format"}


GRID = torch.ones(3, 3, 3)
INDEXED = [
    *((aten.index_select.default, lambda i, d=d: (GRID, d, i)) for d in range(3)),
    *((aten.index_add.default, lambda i, d=d: (GRID, d, i, GRID.narrow(d, 0, 2))) for d in range(3)),
    (aten.index_select.default, lambda i: (GRID[0, 0], 0, i)),
    (aten.index_add.default, lambda i: (GRID[0, 0], 0, i, GRID[0, 0, :2])),
    (aten.index_copy.default, lambda i: (GRID, 0, i, GRID[:2])),
    (aten.index_fill.int_Scalar, lambda i: (GRID, 1, i, 0.5)),
    (aten.gather.default, lambda i: (GRID[0], 1, i[None])),
    (aten.scatter.value, lambda i: (GRID[0], 1, i[:, None], 2.0)),
    (aten.scatter_add.default, lambda i: (GRID[0], 0, i[None], GRID[0])),
    (aten.index.Tensor, lambda i: (GRID, [i, None, i * 0])),
    (aten.index_put.default, lambda i: (GRID, [i], GRID[0])),
    (aten.embedding.default, lambda i: (GRID[0], i)),
    (aten.nll_loss_forward.default, lambda i: (GRID[0, :2], i, None, 1, -100)),
    (aten.nll_loss_forward.default, lambda i: (GRID[0, :2], i, GRID[0, 0], 0, -1)),
    (aten.binary_cross_entropy.default, lambda i: (i.float(), GRID[0, 0, :2])),
    (aten.remainder.Tensor, lambda i: (i, i.abs() - 3)),
]


@pytest.mark.parametrize("bad", [3, -1, -4, 2**40])
@pytest.mark.parametrize(("op", "arguments"), INDEXED, ids=str)
def test_a_check_fails_where_eager_raises_and_with_its_type(op, arguments, bad):
    args, expected, actual = arguments(torch.tensor([0, bad])), None, None
    try:
        op(*args)
    except (IndexError, RuntimeError) as error:
        expected = type(error)
    call = Lowering(op, args, {})
    try:
        call.run(tree_leaves(op(*arguments(torch.tensor([0, 1])))))
    except interpreter.NodeFailed as failure:
        earlier = sum(node[0] == "check" for node in call.graph.nodes[: failure.node_id])
        actual = call.graph.checks[earlier].kind
    assert actual is expected


def lowered_nodes(op, *numbers, dtype=torch.float32):
    graph = ir.Graph()
    lowering.lower(graph, op, (graph.input(0, dtype, (3,)), *numbers), {}, [lowering.Result(dtype, (3,))])
    return graph.nodes


@pytest.mark.parametrize("op", [aten.mul.Tensor, aten.add_.Tensor, aten.clamp_min.default, aten.fill_.Scalar])
def test_a_float_is_not_part_of_the_graph(op):
    unknown = lowered_nodes(op, ir.Number(0, float))
    assert all(lowered_nodes(op, number) == unknown for number in (0.0, 1.0, 0.3))


@pytest.mark.parametrize(
    ("op", "dtype"), [(aten.pow.Tensor_Scalar, torch.float32), (aten.fill.Scalar, torch.float16)]
)
def test_a_number_that_decides_the_formula_or_an_error_is_asked_for(op, dtype):
    with pytest.raises(ir.NeedsValue):
        lowered_nodes(op, ir.Number(0, float), dtype=dtype)


def test_what_the_ir_cannot_express_is_refused():
    x = torch.randn(40)
    with Shadow() as shadow:
        x[x > 0], x.norm(0.5), (x * 1j).sqrt(), x.median()
    refused = {name.split(".")[1] for name in shadow.delegated}
    assert refused >= {"index", "linalg_vector_norm", "sqrt", "median"}
    assert not lowering.is_native(aten.median.default)
