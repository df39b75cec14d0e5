"""Random steps whose sizes change on every call, and whose Python computes with them.

    python -m fuzz.sizes interpreted|compiled FIRST_SEED COUNT

Interpreted steps are cut into regions, which need no compiler. Compiled ones may also replay whole.
"""

import os
import random
import sys
from unittest import mock

import wholestep

from .compare import difference
from .program import Program, load
from .regions import cut

CALLS = 36
SETUP = """\
torch.set_default_dtype(torch.float64)
w0, w1 = nn.Parameter(torch.randn(4, 4) / 2), nn.Parameter(torch.randn(40, 4))
layer, norm, conv = nn.Linear(4, 4), nn.BatchNorm1d(4, eps=0.1), nn.Conv1d(4, 4, 3, padding=1)
cell = nn.GRU(4, 4)
parameters = [w0, w1, *layer.parameters(), *norm.parameters(), *conv.parameters(), *cell.parameters()]
optimizer = torch.optim.{optimizer}
state, log = types.SimpleNamespace(place=0, rows=0), []""".splitlines()
OPTIMIZERS = "SGD(parameters, lr=0.01, momentum=0.5)", "Adam(parameters, lr=0.01, eps=0.1)"

# `h` and `y` have four columns, and any number of rows. {k} is a small constant.
OPERATORS = """\
h = layer(h).tanh()
h = h @ w0
h = norm(h)
h = F.layer_norm(h, (4,), eps=0.1)
h = F.layer_norm(h.t(), h.shape[:1], eps=0.1).t()
h = F.dropout(h, 0.25)
h = h + torch.randn_like(h)
h = h + torch.rand(len(h), 1)
h = h - h.mean(0)
h = h / (h.std(0) + 1)
h = h + h.var()
h = h.softmax(0)
h = h.log_softmax(0) / 4
h = h.cumsum(0) / 8
h = h - h.amax(0)
h = h * h.logsumexp(0).tanh()
h = h.flip(0)
h = h.roll({k}, 0)
h = h.sort(0).values
h = h.topk({k}, 0).values
h = h[:{k}]
h = h[{k}:]
h = h[-{k}:]
h = h[:-1] * h[1:]
h = h[::2]
h = h[1::3]
h = h + h[{k}]
h = h + h[-1]
h = h[: len(y)]
h = h[len(y) :]
h = h[2 : 2 + y.size(0)]
h = h.flatten()[: 4 * {k}].view(-1, 4)
h = h.flatten()[: y.numel()].view(-1, 4)
h = h.view(-1, 2, 4).sum(1)
h = h.reshape(-1, 12)[:, 4:8]
h = h.t().reshape(-1, 4)
h = h.t().contiguous().t()
h = h + h.squeeze().sum(0)
h = h.chunk(2)[-1]
h = h.chunk(3)[0]
h = h.split({k})[-1]
h = h * len(h.split({k}))
h = h.unfold(0, 3, 2).mean(2)
h = h.repeat(2, 1)
h = h.repeat_interleave(2, 0)
h = F.pad(h, (0, 0, 1, 2))
h = F.pad(h.t()[None], (2, 2), mode="reflect")[0].t()
h = F.pad(h, (0, 0, 0, -len(h) % 8))
h = F.pad(h, (0, 0, 0, {k} - len(h)))
h = torch.cat([h, y])
h = torch.cat([y, h[:1], h])
h = h + y
h = h + y.sum(0)
h = h + (h @ y.t()).tanh() @ y / 8
h = h + (h @ y.t()).tril().sum(1, keepdim=True) / 8
h = (h @ y.t()).diagonal()[:, None] * w0[0]
h = (h @ y.t()).t().reshape(len(h), -1).mean(1, keepdim=True) + h
h = h + torch.cdist(h, y + 3).mean(1, keepdim=True)
h = F.scaled_dot_product_attention(h[None, None], y[None, None], y[None, None])[0, 0]
h = F.scaled_dot_product_attention(*[h[None, None]] * 3, is_causal=True)[0, 0]
h = h + torch.eye(len(h)) @ h
h = h + w1[: len(h)]
h = h + w1[torch.arange(len(h))]
h = h + F.embedding(torch.arange(h.size(0)) % 7, w1)
h = h + torch.linspace(0, 1, len(h))[:, None]
h = h + torch.arange(0, 2 * len(h), 2)[:, None] / 64
h = h[torch.randint(len(h), (len(y),))]
h = h[torch.randperm(len(h))]
h = h.index_add(0, torch.arange(len(y)) % 3, y)
h = torch.zeros_like(h).index_add_(0, torch.randint(len(h), (len(y),)), y) + h
h = h[h[:, 0] > 0]
h = h[x.new_ones(len(h)).cumsum(0).long() % 3 != 0]
h = h[(h[:, 1] > 0).nonzero()[:, 0]]
h = w1[(h[:, 0] * 4).long().clamp(0, 9).unique()]
h = h.clone(); h[:{k}] = 0.5
h = h.clone(); h[-{k}:] += h[:{k}].clone()
h = h.clone(); h[len(h) // 2] *= 2
h = conv(h.t()[None])[0].t()
h = conv(h[:, :, None].expand(-1, 4, 5)).mean(2)
h = F.conv1d(h.t()[None], conv.weight, stride=2)[0].t()
h = F.max_pool1d(h.t()[None], 2)[0].t()
h = F.avg_pool1d(h.t()[None], 3, 2, ceil_mode=True)[0].t()
h = F.adaptive_avg_pool1d(h.t()[None], 4)[0].t()
h = h + F.max_pool1d(h.t()[None], len(h))[0].t()
h = h + F.avg_pool1d(h.t()[None], h.size(0))[0].t()
h = F.adaptive_max_pool1d(h.t()[None], 3)[0].t()
h = F.interpolate(h.t()[None], len(y), mode="linear")[0].t()
h = F.interpolate(h.t()[None], scale_factor=0.7)[0].t()
h = cell(h)[0]
h = h + F.cross_entropy(h, torch.arange(len(h)) % 4)
h = h + F.cross_entropy(h.t(), torch.arange(4), label_smoothing=0.1)
h = h + F.mse_loss(h, h.detach().flip(0))
h = h + torch.distributions.Categorical(logits=h).entropy()[:, None]
h = h + torch.distributions.Normal(h, 1).log_prob(h.flip(0)) / 8""".splitlines()
PYTHON = """\
h = h / len(h)
h = h * h.shape[0] ** -0.5
h = h + h.numel() / 100
h = h + h.stride(1) / 100
h = h + (len(h) > {k})
h = h * 2 if len(h) % 2 else h
h = h * 2 if h.size(0) == {k} else h
h = h + 1 if h.shape == y.shape else h
h = h + 1 if list(h.shape) != [{k}, 4] else h
h = h + 1 if len(h) < len(y) else h
h = h + 1 if h.is_contiguous() else h
h = h + 1 if h.is_same_size(y) else h
h = h + len(f"{{len(h)}}")
h = h + (len(h) in (5, 8, 13))
h = h + {{7: 1, 12: 2}}.get(len(h), 0)
h = h + sum(h.shape) / 100
h = h + h.shape.numel() / 100
h = h + max(map(len, (h, y))) / 100
h = h + min(len(h), {k}) / 10
h = h + (torch.arange(len(h)) >= {k}).any().item()
h = h + (torch.arange(len(h)) < {k}).sum().item() / 10
h = h + len(torch.zeros(len(h), dtype=torch.long).tolist()) / 10
h = h + torch.tensor(len(h)) / 100
h = h + torch.full((4,), len(h)) / 100
h = h[: int(len(h) * 0.3) + 1]
h = h[len(h) // 2 :]
h = h[: min(len(h), len(y))]
h = h.view(torch.Size([len(h), 2, 2])).transpose(1, 2).reshape(h.shape[:-1] + (-1,))
h = torch.stack([row * 2 for row in h[:3]])
h = h + sum(h[i] for i in range(len(h) // 8))
h = h + w1[state.place]
h = h + h[:, state.place % 4, None]
h = h.narrow(0, state.place, 2)
h = h + F.one_hot(torch.full((len(h),), state.place % 4), 4)
state.rows += len(h)
log.append(h.shape)
log.append(h.detach()[1:])
log.append(h.size(0) // 3)""".splitlines()
ENDING = "loss = h.sin().mean() + y.sum() * w0[0, 0] / 100", "optimizer.zero_grad()", "loss.backward()"
RESULTS = "h.detach()", "h.detach()[:5]", "h.detach().t()[1:]", "h", "len(h)", "x[1:]"
INPUTS = """\
torch.randn({0}, 4)
torch.randn({0}, 4)
torch.randn(4, {0}).t()
torch.randn({0} + 2, 6)[2:, 1:5]
torch.randn({0}, 4, requires_grad=True)""".splitlines()


def lengths(chooser):
    """One for each call. Those that follow a rule break it late, once it may have been taken for granted."""
    low, step = chooser.choice([2, 2, 4, 9]), chooser.choice([1, 1, 1, 2, 4])
    high = low + chooser.choice([6, 12, 30])
    drawn = [chooser.randint(low, high) // step * step for _ in range(CALLS)]
    if chooser.random() < 0.15:
        drawn.sort(reverse=chooser.random() < 0.5)
    for call in chooser.sample(range(CALLS // 2, CALLS), 5):
        drawn[call] = chooser.choice([0, 1, 2, 3, 4, 2 * high, chooser.randint(low, high)])
    return drawn


def source_of(seed, statements=5):
    chooser = random.Random(seed)
    rows, others = lengths(chooser), lengths(chooser)
    kind = chooser.random()
    if kind < 0.6:
        same = range(CALLS - 6) if kind < 0.1 else chooser.sample(range(CALLS), 4)
        others = [rows[call] if call in same else other for call, other in enumerate(others)]
    elif kind < 0.8:
        others = [5] * CALLS
    body = [
        chooser.choice(PYTHON if chooser.random() < 0.35 else OPERATORS).format(k=chooser.randint(2, 14))
        for _ in range(chooser.randint(1, statements))
    ]
    before = (
        f"x = {chooser.choice(INPUTS).format(f'{rows}[call]')}",
        f"y = {chooser.choice(INPUTS).format(f'{others}[call]')}",
        f"state.place = {[chooser.randint(0, 9) for _ in range(CALLS)]}[call]",
        "del log[:]",
    )
    setup = tuple(line.format(optimizer=chooser.choice(OPTIMIZERS)) for line in SETUP)
    # An empty batch gives a loss of NaN, which would hide every later difference.
    update = "[p.grad.nan_to_num_(0, 0, 0) for p in parameters if p.grad is not None]", "optimizer.step()"
    returned = "loss.detach()", chooser.choice(RESULTS)
    return str(Program(setup, ("h = layer(x)", *body, *ENDING, *update), returned, before, CALLS))


def check(seed, compiles):
    """The first difference from eager, and how many calls replayed whole or in part."""
    source, replayed = source_of(seed), []
    if not compiles or seed % 4 == 0:
        source = cut(source, "plain_step", random.Random(seed), lambda: 'print(end="")')

    def jit(function):
        with mock.patch.dict(os.environ, {} if compiles else {"WHOLESTEP_INTERPRET": "1"}):
            step = wholestep.compile(function)

        def counting(*args):
            before = step._replays
            result = step(*args)
            replayed.append(step._replays > before or bool(wholestep.stats(step).regions))
            return result

        return counting

    problem = difference(load(source), source, jit)
    return problem and f"seed {seed}: {problem}\n{source}", sum(replayed)


if __name__ == "__main__":
    first, count = map(int, sys.argv[2:])
    failures = replayed = 0
    for seed in range(first, first + count):
        problem, calls = check(seed, {"interpreted": False, "compiled": True}[sys.argv[1]])
        failures, replayed = failures + bool(problem), replayed + calls
        if problem:
            print(problem, flush=True)
    print(f"{failures} of {count} programs differ; {replayed} of {count * CALLS} calls replayed")
    sys.exit(bool(failures))
