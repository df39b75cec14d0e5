"""Gradients, their histories and strides, and hooks on autograd's nodes."""

import pytest
import torch
from conformance.harness import raised, state
from support.eager import agrees, assert_agrees
from support.steps import calls, leaf, trained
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
def test_a_vectorised_backward_outside_the_step(jit):
    model, x = jit(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))), leaf(3)
    y = model(x)
    return (
        torch.autograd.functional.jacobian(model, x, vectorize=True),
        torch.autograd.functional.hessian(lambda x: model(x).square().sum(), x, vectorize=True),
        torch.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(torch.eye(2)),
    )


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


def test_a_plain_backward_does_not_need_the_engine(monkeypatch):
    monkeypatch.setattr(wholestep.capture.autograd, "run_engine", None)
    layer = nn.Linear(3, 2)

    @wholestep.compile
    def step(x):
        (slope,) = torch.autograd.grad(layer(x)[:, 0].tanh().sum(), x, create_graph=True)
        (slope @ layer.weight.t()).square().sum().backward()

    step(torch.ones(4, 3, requires_grad=True))
    assert layer.weight.grad.any()
