"""What runs in oneDNN, from real torch.optim steps."""

import os
import re
import subprocess
import sys

import pytest
import torch
from support.eager import run_both_ways
from support.schedules import built
from torch import nn

import wholestep
from wholestep.backends import onednn

pytestmark = pytest.mark.skipif(not onednn.find(), reason="oneDNN is not installed")

WIDTH, BATCH = 1024, 128
OPTIMIZERS = {
    "sgd": "torch.optim.SGD(parameters, lr=0.1)",
    "momentum": "torch.optim.SGD(parameters, lr=0.1, momentum=0.9)",
    "decay": "torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=1e-2, fused=True)",
    "adamw": "torch.optim.AdamW(parameters, lr=1e-4, eps=1e-6, fused=True)",
}


def training(name):
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    optimizer = eval(OPTIMIZERS[name], {"torch": torch, "parameters": layer.parameters()})
    x, y = torch.randn(2, BATCH, WIDTH)

    def step():
        loss = (layer(x).tanh() - y).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, layer, optimizer


@pytest.mark.parametrize(("name", "steps"), [("sgd", 20), ("momentum", 20), ("decay", 2000), ("adamw", 2000)])
def test_an_update_follows_eager(name, steps):
    def body(jit):
        step, layer, optimizer = training(name)
        step, losses = jit(step), []
        for number in range(steps):
            optimizer.param_groups[0]["lr"] *= 0.5 ** (1 / steps)
            if number % (steps // 10) == 0:
                losses.append(step())
            else:
                step()
        return losses, layer.weight.detach(), list(optimizer.state.values())

    runs = run_both_ways(body)
    torch.testing.assert_close(runs.compiled, runs.eager, rtol=1e-3, atol=1e-5)
    said = "panel by panel, which is in oneDNN" if name == "adamw" else "1 accumulate inside oneDNN's product"
    assert said in str(wholestep.explain(runs.step))


def output_of(name, **environment):
    """What a warm step prints, and its loss."""
    script = f"""
import torch, wholestep
from {__name__} import training
torch.manual_seed(0)
step = wholestep.compile(training({name!r})[0])
for _ in range(5):
    step()
print("warm", flush=True)
print("loss", step().item())
"""
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    warm = done.stdout.partition("warm\n")[2]
    return [line for line in warm.splitlines() if ",matmul," in line], float(
        re.search(r"loss (\S+)", warm)[1]
    )


@pytest.mark.parametrize("name", ["decay", "adamw"])
def test_onednn_reports_each_panel(name):
    lines, loss = output_of(name, ONEDNN_VERBOSE="1")
    shapes = [list(map(int, re.search(r"(\d+)x(\d+):\d+x(\d+)", line).groups())) for line in lines]
    assert len(shapes) > 1 and sum(m * k * n for m, k, n in shapes) == WIDTH * BATCH * WIDTH
    assert all("scratchpad:user" in line and ("post-ops:sum" in line) == (name == "decay") for line in lines)
    if name == "decay":
        assert output_of(name, ONEDNN_VERBOSE="1", WHOLESTEP_ONEDNN="") == ([], pytest.approx(loss, rel=1e-5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_products_sum_in_float32(dtype):
    """A sum of 4,096 ones that was kept narrow would stop at 256 or 2,048."""
    layer, x = nn.Linear(4096, 70), torch.ones(33, 4096, requires_grad=True)
    nn.init.ones_(layer.weight)
    layer.weight.data[1:] = torch.randint(-2, 3, (69, 4096))

    def step():
        with torch.autocast("cpu", dtype):
            y = layer(x)
        return y, torch.autograd.grad(y.float().clamp(-8, 8).square().sum(), [x, layer.weight])

    compiled = built(step)
    torch.testing.assert_close(compiled(), step())
    assert compiled()[0][0, 0] == 4096
    if dtype == torch.bfloat16:
        is_native = torch.cpu._is_avx512_bf16_supported()
        assert ("3 in oneDNN" in str(wholestep.explain(compiled))) or not is_native
