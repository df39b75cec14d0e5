"""`torch.func`, whose operators are recorded beneath its own levels of autograd and batching."""

import copy

import torch
import torch.nn.functional as F
from support.eager import assert_agrees, replayed
from torch import nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, stack_module_state, vjp, vmap


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def rows():
    return (torch.randn(6, 4),)


@replayed(rows)
def test_per_sample_gradients():
    model = mlp()

    def loss(weights, x):
        return functional_call(model, weights, x[None]).square().sum()

    def step(x):
        return vmap(grad(loss), (None, 0))({name: w.detach() for name, w in model.named_parameters()}, x)

    return (step,)


@replayed(rows)
def test_maml():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    def loss(weights, x):
        return functional_call(model, weights, x).square().mean()

    def adapted_loss(x):
        weights = dict(model.named_parameters())
        grads = grad(loss)(weights, x)
        return loss({name: weights[name] - 0.1 * grads[name] for name in weights}, x + 1)

    def step(x):
        optimizer.zero_grad()
        vmap(adapted_loss)(x.view(2, 3, 4)).mean().backward()
        optimizer.step()

    return step, model, optimizer


@replayed(rows)
def test_an_ensemble_on_a_meta_model():
    members = [mlp() for _ in range(3)]
    weights, buffers = stack_module_state(members)
    base, optimizer = copy.deepcopy(members[0]).to("meta"), torch.optim.SGD(weights.values(), 0.1)

    def step(x):
        outputs = vmap(lambda *state: functional_call(base, state, (x,)))(weights, buffers)
        outputs.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return outputs.detach()

    return step, *weights.values()


@replayed(rows)
def test_jacobians_and_their_products():
    model = mlp().requires_grad_(False)

    def step(x):
        y, pull_back = vjp(model, x)
        second = vmap(hessian(lambda row: model(row).sum()))(x)
        return vmap(jacrev(model))(x), jacfwd(model)(x[0]), jvp(model, (x,), (x * 2,)), pull_back(y), second

    return (step,)


@replayed(rows)
def test_draws_under_vmap():
    return (lambda x: vmap(lambda row: F.dropout(row, 0.5) + torch.randn(4), randomness="different")(x),)


def test_vectorised_jacobians_of_a_compiled_module():
    def body(jit):
        model, found = jit(mlp()), []
        for _ in range(5):
            x = torch.randn(4)
            found += [torch.autograd.functional.jacobian(model, x, vectorize=True), jacrev(model)(x).detach()]
            found += [vmap(model)(x.expand(2, 4)).detach(), model(x).detach()]
        return found

    assert_agrees(body)


def test_a_transform_that_raises_leaves_the_step_usable():
    def body(jit):
        def step(x, reduce):
            try:
                return grad(lambda x: reduce(x.sin()))(x * 2) + 1
            except RuntimeError as error:
                return str(error)

        step = jit(step)
        return [step(torch.randn(3), reduce) for reduce in (torch.sum, torch.neg) * 3]

    assert_agrees(body)
