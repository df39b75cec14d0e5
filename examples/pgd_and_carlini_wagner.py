"""Attacks a small convolutional digit classifier with PGD (L-infinity) and Carlini-Wagner (L2)."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import wholestep

BATCH, RADIUS = 50, 0.2


@wholestep.compile(fullgraph=True)
def pgd_step(model, images, clean, labels):
    images = images.detach().requires_grad_()
    (slope,) = torch.autograd.grad(F.cross_entropy(model(images), labels), images)
    moved = images.detach() + RADIUS / 8 * slope.sign()
    return moved.clamp(clean - RADIUS, clean + RADIUS).clamp(0, 1)


def pgd(model, clean, labels):
    images = clean.clone()
    for _ in range(40):
        images = pgd_step(model, images, clean, labels)
    return images


@wholestep.compile(fullgraph=True)
def carlini_wagner_step(model, w, optimizer, clean, labels, best, least):
    images = (w.tanh() + 1) / 2
    logits, is_label = model(images), F.one_hot(labels, 10).bool()
    margin = (logits * is_label).sum(1) - logits.masked_fill(is_label, -torch.inf).amax(1)
    distance = (images - clean).square().flatten(1).sum(1)
    optimizer.zero_grad()
    (distance + margin.clamp(min=-0.1)).sum().backward()
    optimizer.step()
    with torch.no_grad():  # `best[better] = images[better]` would break the graph
        better = (margin < 0) & (distance < least)
        least.copy_(torch.where(better, distance, least))
        best.copy_(torch.where(better.view(-1, 1, 1, 1), images, best))


def carlini_wagner(model, clean, labels):
    w = torch.atanh((2 * clean - 1) * 0.98).requires_grad_()
    optimizer = torch.optim.Adam([w], lr=0.1)  # a new one for each batch, and one compiled step for all
    best, least = clean.clone(), torch.full((len(clean),), torch.inf)
    for _ in range(100):
        carlini_wagner_step(model, w, optimizer, clean, labels, best, least)
    return best


def train(images, labels):
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(300):
        rows = torch.randint(len(images), (BATCH,))
        F.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval().requires_grad_(False)


def main():
    torch.manual_seed(0)
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16).float().view(-1, 1, 8, 8), torch.tensor(classes)
    held_out = 4 * BATCH
    model = train(images[held_out:], labels[held_out:])
    images, labels = images[:held_out], labels[:held_out]
    for name, attack in {
        "clean": lambda _, clean, __: clean,
        "PGD": pgd,
        "Carlini-Wagner": carlini_wagner,
    }.items():
        batches = zip(images.split(BATCH), labels.split(BATCH), strict=True)
        found = torch.cat([attack(model, *batch) for batch in batches])
        accuracy = (model(found).argmax(1) == labels).float().mean()
        distance = (found - images).flatten(1).norm(dim=1).mean()
        print(f"{name}: accuracy {accuracy:.3f} at a mean L2 distance of {distance:.2f}", flush=True)
    print(wholestep.stats(pgd_step), wholestep.stats(carlini_wagner_step), sep="\n")


if __name__ == "__main__":
    main()
