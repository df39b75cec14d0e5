"""A physics-informed network solves u'' = -pi^2 sin(pi x), with u(-1) = u(1) = 0: first Adam, then LBFGS.

LBFGS reads the loss at each turn of its line search, so its closure is what to compile.
"""

import torch
from torch import nn

import wholestep


def slope(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    grid, ends = torch.linspace(-1, 1, 128).unsqueeze(1), torch.tensor([[-1.0], [1.0]])
    solution = torch.sin(torch.pi * grid)

    @wholestep.compile(fullgraph=True)
    def closure():
        model.zero_grad()
        x = grid.detach().requires_grad_()
        residual = slope(slope(model(x), x), x) + torch.pi**2 * torch.sin(torch.pi * x)
        loss = residual.square().mean() + 10 * model(ends).square().mean()
        loss.backward()
        return loss.detach()

    def report(stage):
        print(f"{stage}: error {(model(grid) - solution).abs().max():.6f}", flush=True)

    report("untrained")
    adam = torch.optim.Adam(model.parameters(), lr=3e-3)
    adam_step = wholestep.compile(adam.step, fullgraph=True)  # the closure joins its graph
    for _ in range(500):
        adam_step(closure)
    report("Adam")
    torch.optim.LBFGS(model.parameters(), max_iter=300, history_size=20, line_search_fn="strong_wolfe").step(
        closure
    )
    report("LBFGS")
    print(wholestep.stats(adam_step), wholestep.stats(closure), sep="\n")


if __name__ == "__main__":
    main()
