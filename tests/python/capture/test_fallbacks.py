"""What the graph cannot hold: calls that run outside it, delegated operators, and steps that run eagerly."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conformance.harness import raised, state
from support.eager import agrees
from support.processes import run_python
from support.steps import calls, trained
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import wholestep


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@agrees()
def test_torchscript_reads_pending_tensors_even_once_it_fuses(jit):
    unit = torch.jit.CompilationUnit("def f(x):\n    return (x * 2 + 1).tanh() * x\n")
    for _ in range(4):
        unit.f(torch.randn(4, 3))
    return trained(jit, unit.f), calls(jit(lambda x: unit.f(x + 1) * 2))


@agrees()
def test_tensors_inside_python_data(jit):
    @jit
    def step(x):
        y, row = x * 2, (x[:, 0] > 0).sum() % 4
        return [
            torch.tensor([y[0, 0], y[1, 1]]),
            torch.Tensor([(y + 1)[0, 0], 2.0]),
            torch.LongTensor([row + 1]),
            torch.as_tensor(y + 2, dtype=torch.float64),
            torch.asarray(y + 3, copy=True),
            y.new_tensor([(y + 4)[0, 0]]),
            y[[row * 1, row * 0], [0, 1]],
            y[: row + 1],
            y[row * 1],
            torch.zeros(row + 1),
            torch.tensor_split(y, (row + 1).view(1)),
            torch.add(y, y, alpha=y[0, 0] * 3),
            np.array(y * 5),
            f"{y[0, 0] * 6:.3f} {y[0] > 0}",
        ]

    return calls(step)


@agrees()
def test_packed_sequences_and_ctc_read_their_lengths(jit):
    lstm = nn.LSTM(3, 4)

    @jit
    def step(x):
        lengths = torch.tensor([3, 2]) + (x.sum() > -100)
        output, _ = lstm(nn.utils.rnn.pack_padded_sequence(x, lengths))
        padded, sizes = nn.utils.rnn.pad_packed_sequence(output)
        loss = F.ctc_loss(padded.log_softmax(2), torch.ones(2, 1, dtype=torch.long), sizes + 0, sizes * 0 + 1)
        loss.backward()
        return loss

    return calls(step, 4, 2, 3), state(lstm)


@agrees()
def test_forward_mode_differentiation(jit):
    @jit
    def step(x):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual((forward_ad.make_dual(x * 2, x + 1).tanh() * x).sum(0)))

    return calls(step)


@agrees()
def test_jacobians_and_hessians(jit):
    def function(x):
        return (x.sin() * x.sum()).square()

    @jit
    def step(x):
        functional = torch.autograd.functional
        return (
            functional.jacobian(function, x * 2, vectorize=True),
            functional.hessian(lambda x: function(x).sum(), x * 2),
            functional.jvp(function, x * 2, x),
            torch.func.jacrev(function)(x * 3),
        )

    return calls(step, 3)


@agrees()
def test_complex_sparse_and_meta_tensors_fall_back(jit):
    def between(hidden):
        spectrum = torch.fft.fft(hidden)
        sparse = torch.sparse.mm(torch.eye(4).to_sparse(), hidden)
        assert hidden.to("meta").exp().is_meta
        return spectrum.abs() + spectrum.conj().imag + sparse

    return trained(jit, between)


@agrees()
def test_a_subclass_runs_its_own_code_on_real_values(jit):
    log = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            if func is torch.Tensor.tanh:
                log.append(result.tolist())
            return result

    return trained(jit, lambda hidden: hidden.as_subclass(Logged).tanh().as_subclass(torch.Tensor)), log


@agrees()
def test_another_librarys_operator_runs_once_on_real_values(jit):
    log, library = [], torch.library.Library("another", "FRAGMENT")
    library.define("note(Tensor x) -> Tensor")
    library.impl("note", lambda x: log.append(x.tolist()) or x + 1, "CPU")
    try:
        return calls(jit(lambda x: torch.ops.another.note(x * 2) * 3)), log
    finally:
        library._destroy()


@agrees()
def test_modes_entered_inside_the_step(jit):
    counts = []

    def between(hidden):
        with torch.device("cpu"):
            hidden = hidden + torch.ones(3)
        with FlopCounterMode(display=False) as counter:
            hidden = hidden @ torch.eye(3)
        counts.append(counter.get_total_flops())
        return hidden

    return trained(jit, between), counts


@agrees(breaks=0)
def test_a_delegated_operator_and_its_derivative(jit):
    return trained(jit, lambda hidden: torch.linalg.solve(hidden.t() @ hidden + torch.eye(3), hidden.t()).t())


@agrees()
def test_a_delegated_operator_that_fails_late_leaves_what_came_before(jit):
    count, weight = torch.zeros(()), torch.ones(3, requires_grad=True)
    optimizer = torch.optim.Adam([weight])

    @jit
    def step(x, sign):
        count.add_(1)
        factor = torch.special.bessel_j0(x).sum() * 0 + torch.linalg.inv(torch.eye(3) * sign)
        count.add_(torch.rand(()))
        (factor @ weight).sum().backward()
        optimizer.step()

    return [
        (raised(step, torch.randn(3), sign), state(count, weight, optimizer)) for sign in (0.0, 1.0, 0.0, 2.0)
    ]


@agrees(breaks=0)
def test_a_delegated_operator_keeps_the_default_dtype_of_its_line(jit):
    @jit
    def step():
        torch.set_default_dtype(torch.float64)
        try:
            return torch.logspace(0, 1, 3)
        finally:
            torch.set_default_dtype(torch.float32)

    return step()


@pytest.mark.parametrize("layer", ["encoder", "layer", "attention"])
def test_masked_inference_takes_eagers_fast_path(layer):
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    encoder, x = nn.TransformerEncoder(block, 2).eval(), torch.randn(2, 4, 8)
    padding, bias = torch.arange(4) >= torch.tensor([[4], [2]]), torch.randn(4, 4).relu()
    function = {
        "encoder": lambda: encoder(x * 1, src_key_padding_mask=padding),
        "layer": lambda: block(x * 1, src_mask=bias),
        "attention": lambda: block.self_attn(
            x, x, x, key_padding_mask=padding | padding[:, -1:], need_weights=False
        )[0],
    }[layer]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        step = wholestep.compile(function)
        for _ in range(5):
            torch.testing.assert_close(step(), function(), equal_nan=True)


def test_another_mode_means_one_warning_and_eager():
    step = wholestep.compile(lambda: torch.ones(2) * 2)
    with pytest.warns(RuntimeWarning, match="runs eagerly") as caught, torch.device("meta"):
        assert step().is_meta
        assert step().is_meta
    assert len(caught) == 1


def test_without_a_compiler_there_is_one_warning_and_the_right_result(tmp_path):
    source = """
        import torch, wholestep
        weight = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.25)
        @wholestep.compile
        def step():
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
        for _ in range(40):
            step()
        print(weight.tolist(), wholestep.stats(step).compiles)
    """
    result = run_python(
        source, PATH=str(tmp_path), CC="", WHOLESTEP_CC="", WHOLESTEP_CACHE_DIR=str(tmp_path / "cache")
    )
    assert result.stdout == "[-9.0, -9.0, -9.0] 0\n"
    assert result.stderr.count("no C compiler:") == 1
