"""Ignite: a supervised trainer, and an evaluator that runs after each epoch."""

import time

import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
pixels = F.interpolate(torch.tensor(pixels / 16).float().view(-1, 1, 8, 8), 16)
loader = DataLoader(TensorDataset(pixels, torch.tensor(digits)), batch_size=64, shuffle=True)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(1152, 10)),
)
trainer = create_supervised_trainer(model, torch.optim.RMSprop(model.parameters(), 1e-3), F.cross_entropy)
evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy(), "loss": Loss(F.cross_entropy)})
history = []
trainer.add_event_handler(
    Events.EPOCH_COMPLETED, lambda: history.append(evaluator.run(loader).metrics["loss"])
)

began = time.perf_counter()
trainer.run(loader, max_epochs=80)
assert evaluator.state.metrics["accuracy"] > 0.95
print(time.perf_counter() - began, history[0])
