"""Ways to reach a tensor that the function mode does not see, and tensors that the graph cannot hold."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.dlpack
from conformance.harness import raised, state
from support.eager import agrees
from support.steps import calls, trained
from torch import nn
from torch.autograd import Variable, forward_ad
from torch.utils.flop_counter import FlopCounterMode


@agrees(breaks=0)
def test_legacy_constructors_and_parameters_alias_a_pending_tensor(jit):
    @jit
    def step(x):
        y = x * 2
        aliases = Variable(y), torch.Tensor(y), nn.Parameter(y), y.as_subclass(torch.Tensor)
        y.add_(1)
        return [alias.detach() + 1 for alias in aliases]

    return calls(step)


@agrees()
def test_set_rebinds_to_a_pending_tensor(jit):
    return calls(jit(lambda x: torch.empty(0).set_(x.exp()) + 1))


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
def test_numpy_writes_between_a_read_and_the_flush(jit):
    array = np.ones(3, np.float32)
    shared = torch.from_numpy(array)

    @jit
    def step(x):
        early = x * shared
        array[:] += 1
        late = x * shared
        shared.mul_(0.5)
        exposed = x.exp()
        view = exposed.numpy()
        doubled = exposed * 2
        view[0] = 7
        exposed.add_(1)
        return early, late, array.copy(), doubled, view.copy()

    return calls(step)


@agrees()
def test_dlpack_sees_and_changes_real_values(jit):
    @jit
    def step(x):
        y = x * 2
        alias = torch.from_dlpack(y)
        y.add_(1)
        capsule = torch.utils.dlpack.to_dlpack(x * 3)
        return alias + 0, np.from_dlpack(x * 4).copy(), torch.from_dlpack(capsule) + 1

    return calls(step)


@agrees()
def test_a_dlpack_alias_made_before_the_call(jit):
    original = torch.zeros(4, 3)
    alias = torch.from_dlpack(original)

    @jit
    def step(x):
        original.add_(x)
        seen = alias * 2
        alias.mul_(0.5)
        return seen, original + 0

    return calls(step)


@agrees()
def test_one_storage_under_two_dtypes(jit):
    @jit
    def step(x):
        y = x * 2
        bits = y.view(torch.int32)
        bits.bitwise_and_(0x7FFFFFFF)
        return y + 1

    return calls(step)


@agrees()
def test_copying_and_saving_inside_the_step(jit):
    @jit
    def step(x):
        file = io.BytesIO()
        torch.save(x * 2, file)
        file.seek(0)
        return (
            torch.load(file) + 1,
            copy.deepcopy(x * 3),
            pickle.loads(pickle.dumps(x * 4)),
            (x * 5).apply_(abs),
        )

    return calls(step)


@agrees(breaks=0)
def test_a_hook_on_an_accumulate_grad_node(jit):
    layer, log = nn.Linear(3, 3), []
    nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in layer.parameters()]
    for node in nodes:
        node.register_prehook(lambda grads: (grads[0] * 2,))
        node.register_hook(lambda *_: log.append("accumulated"))
    direct = jit(lambda x: layer(x).square().sum().backward())
    through_a_view = jit(lambda x: (x @ layer.weight.t()).square().sum().backward())
    return calls(direct), calls(through_a_view), log, state(layer), len(nodes)


@agrees(breaks=0)
def test_a_hook_on_a_grad_fn(jit):
    def between(hidden):
        hidden.grad_fn.register_prehook(lambda grads: (-grads[0],))
        return hidden

    return trained(jit, between)


@agrees(breaks=0)
def test_saved_tensor_hooks_change_what_backward_reads(jit):
    def between(hidden):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: saved.detach().round(), lambda saved: saved
        ):
            return hidden.sin() * hidden

    return trained(jit, between)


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
    log, library = [], torch.library.Library("blind_spots", "FRAGMENT")
    library.define("note(Tensor x) -> Tensor")
    library.impl("note", lambda x: log.append(x.tolist()) or x + 1, "CPU")
    try:
        return calls(jit(lambda x: torch.ops.blind_spots.note(x * 2) * 3)), log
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
def test_data_changed_between_forward_and_backward(jit):
    """Eager's backward reads a weight's memory as it is then, and `linear` keeps the memory that it had."""
    layer = nn.Linear(3, 3)

    @jit
    def step(x):
        x.requires_grad_()
        loss = layer(x).sum()
        layer.weight.data.mul_(2)
        layer.weight.data = layer.weight.data / 3
        loss.backward()
        return x.grad

    return calls(step), state(layer)


@agrees(breaks=0)
def test_columns_of_one_tensor_are_combined_in_place(jit):
    return calls(jit(lambda x: (x[:, 0].add_(x[:, 1]), x)))
