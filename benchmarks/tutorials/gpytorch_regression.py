"""GPyTorch: the hyperparameters of an exact Gaussian process."""

import time

import gpytorch
import torch


class Process(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


torch.manual_seed(0)
x = torch.linspace(0, 1, 200)
y = (6 * x).sin() + 0.2 * torch.randn(200)
model = Process(x, y)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

began, losses = time.perf_counter(), []
for _ in range(3000):
    optimizer.zero_grad()
    loss = -likelihood(model(x), y)
    loss.backward()
    losses.append(loss.item())
    optimizer.step()
print(time.perf_counter() - began, sum(losses[:100]))
