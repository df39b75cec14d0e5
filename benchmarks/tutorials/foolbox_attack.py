"""Foolbox: PGD against a classifier, at several strengths."""

import time

import foolbox
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2048, 10)),
).eval()
target, attack = foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu"), foolbox.attacks.LinfPGD()

began, distances = time.perf_counter(), []
for images in torch.rand(25, 16, 3, 32, 32):
    _, adversarials, _ = attack(target, images, model(images).argmax(1), epsilons=[0.001, 0.003, 0.01, 0.03])
    distances += [(adversarial - images).abs().mean().item() for adversarial in adversarials]
print(time.perf_counter() - began, sum(distances))
