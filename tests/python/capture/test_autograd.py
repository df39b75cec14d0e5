"""Corners of autograd, indexing and random draws in which capture once differed from eager."""

import weakref

import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from conformance.harness import raised, state
from support.eager import agrees, assert_agrees
from support.steps import leaf
from torch import nn

import wholestep


@agrees(breaks=0)
def test_a_leaf_takes_gradients_of_another_dtype(jit):
    weight = leaf(3, dtype=torch.bfloat16)
    weight.grad_dtype = torch.float32
    jit(lambda: weight.square().sum().backward())()
    return weight.grad


@agrees(breaks=0)
def test_a_view_taken_under_no_grad_gets_no_gradient(jit):
    weight = leaf(3, 2)

    @jit
    def step():
        with torch.no_grad():
            row = weight[0]
        (row * weight).sum().backward()
        return row.grad, weight.grad

    return step()


@agrees()
def test_a_frozen_leaf_gains_a_history(jit):
    first, second, other = leaf(3), leaf(3), leaf(3)
    second.sum().backward()

    @jit
    def step():
        loss = (first + 1).sum()
        first.requires_grad_(False).add_(other)
        second.requires_grad_(False).add_(other)
        return raised(loss.backward), second.detach_().grad

    return step()


@agrees(breaks=0)
def test_a_derivative_that_eager_lacks_raises(jit):
    return jit(lambda x: (raised((x // 2).sum().backward), x // 2))(leaf(3))


@agrees()
def test_foreach_writes_beneath_autograd_spoil_saved_tensors(jit):
    @jit
    def step(write):
        saved = torch.ones(3) * 2
        loss = (saved * leaf(3)).sum()
        write(saved)
        return raised(loss.backward), saved

    return [
        step(torch.autocast("cpu")(lambda x: torch._foreach_mul_([x], 2))),
        step(lambda x: torch._foreach_mul_([x], np.float32(2))),
        step(lambda x: torch._foreach_add_([x, x[:2]], [x, x[:2]])),
    ]


@agrees()
def test_out_outgrows_memory_that_the_graph_reads(jit):
    memory = torch.arange(50_000.0)
    return jit(lambda: (memory * 2, torch.add(torch.ones(900_000), 1, out=memory[:0])))()


@agrees(breaks=0)
def test_weights_change_through_data_between_forward_and_backward(jit):
    @jit
    def step(parameters, forward):
        out = forward(torch.randn(3, 2, 4))
        for parameter in parameters:
            parameter.data.mul_(1.5)
        (out[0] if isinstance(out, tuple) else out).sin().sum().backward()
        return [parameter.grad for parameter in parameters]

    layers = nn.LSTM(4, 4), nn.GRU(4, 4), nn.TransformerEncoderLayer(4, 2, 4)
    found = [step(list(layer.parameters()), layer) for layer in layers]
    for function in (torch.norm, torch.var, lambda weight: F.layer_norm(weight, (4,))):
        weight = leaf(2, 4)
        found.append(step([weight], lambda x, weight=weight, function=function: x * function(weight)))
    return found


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


@agrees()
def test_a_foreach_optimizer_over_parameters_that_overlap(jit):
    whole = leaf(3, 2)
    row = whole.detach()[0].requires_grad_()
    optimizer = torch.optim.Adam([whole, row], 0.1, weight_decay=0.5, foreach=True)
    (whole * row).sum().backward()
    jit(optimizer.step)()
    return state(whole, optimizer)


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


@agrees(breaks=0)
def test_draws_from_computed_distributions_follow_eagers_stream(jit):
    @jit
    def step(x, generator):
        mean, spread = x.tanh(), x.sigmoid()
        drawn = [
            D.Normal(mean, spread).sample(),
            D.Categorical(spread).sample(),
            D.Bernoulli(spread).sample(),
        ]
        drawn += [torch.normal(mean, 0.5, generator=generator), torch.normal(2, spread), torch.normal(mean)]
        drawn += [torch.normal(mean[0], spread), torch.bernoulli(spread.t(), generator=generator)]
        drawn += [
            torch.multinomial(spread[0], 1, generator=generator),
            torch.multinomial(spread.t(), 1, True),
        ]
        return (
            drawn,
            torch.autograd.grad(sum(each.sum() for each in drawn), x),
            torch.rand(2, generator=generator),
        )

    return [
        step(leaf(*shape, dtype=dtype), generator)
        for shape in ((2, 3), (37, 70))
        for dtype in (torch.float32, torch.float64)
        for generator in (None, torch.Generator().manual_seed(1))
    ]


@pytest.mark.parametrize("draw", [torch.bernoulli, lambda x: torch.normal(0, x), lambda x: x.multinomial(1)])
@pytest.mark.parametrize("bad", [-1.0, float("nan")])
def test_a_computed_distribution_is_still_checked(draw, bad):
    with pytest.raises(RuntimeError):
        wholestep.compile(lambda x: draw(x * 1))(torch.tensor([0.5, bad]))


def test_a_result_written_in_place_with_a_function_of_itself_is_freed():
    def step(x):
        y = x * 2
        return y.sub_(1 / y)

    storage = weakref.ref(wholestep.compile(step)(leaf(3)).untyped_storage())
    assert storage() is None


def through_torch(tensors, path):
    torch.save(tensors, path)
    return torch.load(path)


def through_safetensors(tensors, path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(tensors, path)
    return safetensors.load_file(path)


@pytest.mark.parametrize("reload", [through_torch, through_safetensors])
def test_weights_from_a_checkpoint_break_the_graph_only_while_numpy_shares_them(
    reload, tmp_path, monkeypatch
):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")
    norm = nn.BatchNorm1d(3)
    norm.load_state_dict(reload(norm.state_dict(), tmp_path / "weights"), assign=True)
    optimizer = torch.optim.RMSprop(norm.parameters())

    @wholestep.compile
    def step(array=None):
        norm(torch.randn(4, 3)).exp().sum().backward()
        optimizer.step()
        return array is None or array.tolist()

    assert step() and step()
    assert wholestep.stats(step).graphs == 1
    assert step(norm.bias.detach().numpy()) == norm.bias.tolist()


@agrees(breaks=0)
def test_a_saved_tensor_is_detached_in_place(jit):
    @jit
    def step(weight, function):
        hidden = weight * 2
        loss = function(hidden, weight).sum()
        hidden.detach_()
        return raised(loss.backward), weight.grad

    return [step(leaf(3, 3), function) for function in (torch.mul, torch.add, F.linear, F.cross_entropy)]


@agrees(breaks=0)
def test_alpha_counts_only_as_true_or_false_when_booleans_are_added(jit):
    @jit
    def step(x, alpha):
        return torch.add(x > 0, x > -0.5, alpha=alpha)

    return [step(torch.linspace(-1, 1, 6), alpha) for alpha in (-1, 0, 2, 256, True)]


@agrees(breaks=0)
def test_an_inference_tensor_is_neither_saved_nor_written(jit):
    weight = leaf(3)
    with torch.inference_mode():
        frozen = torch.randn(3)

    @jit
    def step():
        with torch.inference_mode():
            frozen.add_(1)
        refused = raised(lambda: F.mse_loss(frozen, weight)), raised(lambda: frozen.mul_(2))
        return refused, frozen + weight, frozen

    return step()


@agrees(breaks=0)
def test_gradients_that_pass_through_keep_their_history(jit):
    x, other = leaf(2, 3), leaf(2, 3)
    passing = [lambda x: x, lambda x: x + other, torch.clone, torch.sum, lambda x: torch.cat([other, x])]
    computing = [lambda x: x * 1, torch.mean, torch.fliplr, lambda x: other - x]

    @jit
    def step():
        outputs = [function(x) for function in passing + computing]
        found = [torch.autograd.grad(y, x, y.cos(), retain_graph=True)[0] for y in outputs]
        found[1].sum().backward()
        return [(gradient.requires_grad, gradient.is_leaf, gradient * 1) for gradient in found], other.grad

    return step()


@agrees(breaks=0)
def test_a_tensor_unfrozen_after_the_forward_gets_a_second_order_gradient(jit):
    critic, x = torch.randn(3), leaf(3)

    @jit
    def step():
        score = (critic * x).sin().sum()
        critic.requires_grad_()
        torch.autograd.grad(score, x, create_graph=True)[0].square().sum().backward()
        return critic.grad, x.grad

    return step()


@agrees(breaks=0)
def test_which_constant_gradients_have_a_history(jit):
    x, layer = leaf(3), nn.Linear(3, 2)

    @jit
    def step():
        outputs = [x**0, x**1, x.clone().zero_(), x.div(2, rounding_mode="floor")]
        found = [torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0] for y in outputs]
        found += torch.autograd.grad(layer(torch.ones(0, 3)).sin().sum(), layer.weight, create_graph=True)
        return [(gradient.requires_grad, gradient.detach()) for gradient in found]

    return step()


@agrees(breaks=0)
def test_a_write_through_data_meets_what_eager_saved(jit):
    x, tokens = leaf(2, 2), leaf(3, 3)

    @jit
    def step():
        greatest, attended = x.max(), F.scaled_dot_product_attention(tokens, tokens, tokens)
        greatest.data.zero_()
        tokens.data.mul_(3)
        (greatest + attended.sin().sum()).backward()
        return x.grad, tokens.grad

    return step()


@agrees(breaks=0)
def test_a_gradients_graph_notices_a_write_to_what_it_saved(jit):
    weight = leaf(3)

    def second_backward(function):
        x = weight.exp() + 1
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        x.mul_(2)
        return raised(slope.sum().backward)

    def product(side):
        other, cotangent = leaf(3), leaf(3)
        slopes = torch.autograd.grad(weight * other, [weight, other], cotangent, create_graph=True)
        other.detach().mul_(2)
        return raised(slopes[side].sum().backward), cotangent.grad

    return jit(
        lambda: (
            second_backward(torch.sin),
            second_backward(torch.log1p),
            product(0),
            product(1),
            weight.grad,
        )
    )()


LAYERS = nn.Linear(6, 2), nn.Conv2d(4, 4, 1)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda x: LAYERS[0](x).square().sum(),
        lambda x: LAYERS[1](x).sum(),
        lambda x: x.sum(),
        lambda x: x.relu().sum(),
        lambda x: (x * 2 + x.sin()).mean(),
        lambda x: x.sum(1).square().sum(),
        lambda x: x[:, 1:].exp().sum(),
        lambda x: x.flatten(1).softmax(1)[:, 0].sum(),
    ],
)
def test_gradients_have_eagers_strides(loss_of, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")

    def step(x):
        x, seen = x.permute(0, 3, 1, 2).requires_grad_(), []
        seen += torch.autograd.grad(loss_of(x), x)
        seen += torch.autograd.grad(loss_of(x).square() + x.square().sum(), x, create_graph=True)
        hidden = x * 1
        hidden.register_hook(seen.append)
        loss_of(hidden).backward()
        return [(gradient.stride(), gradient.detach()) for gradient in seen]

    assert_agrees(lambda jit: jit(step)(torch.randn(2, 5, 6, 4)))


@agrees(breaks=0)
def test_create_graph_after_a_write_to_an_argument_that_eager_does_not_save(jit):
    @jit
    def step(function, is_tracked):
        weight = leaf(3, 3)
        hidden = weight * 2
        loss = function(hidden).sin().sum()
        with torch.set_grad_enabled(is_tracked):
            hidden.add_(1)
        (slope,) = torch.autograd.grad(loss + hidden.sum(), weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)

    functions = lambda x: F.cross_entropy(x, torch.arange(3)), lambda x: x.max(1).values, lambda x: 2 / x
    return [step(function, is_tracked) for function in functions for is_tracked in (True, False)]


@agrees(breaks=0)
def test_a_vectorised_backward_outside_the_step(jit):
    model, x = jit(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))), leaf(3)
    y = model(x)
    return (
        torch.autograd.functional.jacobian(model, x, vectorize=True),
        torch.autograd.functional.hessian(lambda x: model(x).square().sum(), x, vectorize=True),
        torch.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(torch.eye(2)),
    )


@agrees(breaks=0)
def test_the_choice_of_attentions_kernel_decides_its_strides(jit):
    @jit
    def step(x):
        usual = F.scaled_dot_product_attention(x, x, x)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return [(y, y.stride()) for y in (usual, F.scaled_dot_product_attention(x, x, x))]

    return step(torch.randn(2, 5, 3, 4).transpose(1, 2))


@agrees(breaks=0)
def test_memory_is_read_and_written_under_dtypes_of_one_size(jit):
    kept = torch.randn(4, 6)

    @jit
    def step():
        kept.mul_(-2)
        kept.view(torch.int32)[1:3].bitwise_and_(0x7FFFFFFF)
        return kept + 1, (kept > 0).view(torch.uint8) * 3, kept.half().view(torch.int16)[:, ::2] + 1

    return step(), step(), kept


def misaligned(tensor):
    memory = bytearray(b"-" + tensor.detach().numpy().tobytes())
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


@agrees()
def test_unaligned_memory_that_others_can_see_is_trained_in_place(jit):
    weight = misaligned(torch.randn(5)).requires_grad_()
    address, optimizer = weight.data_ptr(), torch.optim.Adam([weight])
    step = jit(lambda: (weight.sin().sum().backward(), optimizer.step()))
    return step(), step(), state(weight), weight.data_ptr() == address


def test_unaligned_weights_of_a_mapped_file_are_trained_in_one_graph(tmp_path):
    values = torch.randn(5)
    (tmp_path / "weights").write_bytes(b"-" + values.numpy().tobytes())
    storage = torch.UntypedStorage.from_file(str(tmp_path / "weights"), False, 21)[1:]
    weight = nn.Parameter(torch.empty(0).set_(storage))
    optimizer = torch.optim.SGD([weight], lr=1)
    step = wholestep.compile(
        lambda: (optimizer.zero_grad(), weight.sum().backward(), optimizer.step()), fullgraph=True
    )
    for _ in range(5):
        step()
    torch.testing.assert_close(weight.detach(), values - 5)
    assert wholestep.stats(step).replays
