"""What backward reads, and when it refuses, after a tensor that the forward saved has been changed."""

import numpy as np
import torch
import torch.nn.functional as F
from conformance.harness import raised, state
from support.eager import agrees
from support.steps import calls, leaf, trained
from torch import nn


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
def test_saved_tensor_hooks_change_what_backward_reads(jit):
    def between(hidden):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: saved.detach().round(), lambda saved: saved
        ):
            return hidden.sin() * hidden

    return trained(jit, between)
