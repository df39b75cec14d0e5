"""Trains a classifier on handwritten digits, then fools it by running Adam over the images themselves.

The attack runs twice, eagerly and compiled, from the same plain PyTorch step.
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import wholestep

BATCH = 36
TEST_IMAGES = 10 * BATCH


def train(images, labels, epochs=30):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    @wholestep.compile
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    for epoch in range(1, epochs + 1):
        batches = torch.randperm(len(images)).split(BATCH)[:-1]  # the last one is short
        losses = [step(images[batch], labels[batch]) for batch in batches]
        if epoch % 10 == 0:
            print(f"  epoch {epoch}: loss {torch.stack(losses).mean():.4f}", flush=True)
    return model.requires_grad_(False)


def attack_step(model, logits, optimizer, clean, targets):
    """Moves the images towards the target classes while keeping them near the originals."""
    optimizer.zero_grad()
    images = logits.sigmoid()  # keeps pixels between 0 and 1
    loss = F.cross_entropy(model(images), targets, reduction="sum") + 0.3 * (images - clean).square().sum()
    loss.backward()
    optimizer.step()


def attack(step, model, images, targets, steps=200):
    """Returns the adversarial images, and the seconds that each step took."""
    results, seconds = [], []
    for clean, target in zip(images.split(BATCH), targets.split(BATCH), strict=True):
        logits = clean.logit(eps=0.02).requires_grad_()
        optimizer = torch.optim.Adam([logits], lr=0.05)  # a new one reuses the compiled step
        for _ in range(steps):
            began = time.perf_counter()
            step(model, logits, optimizer, clean, target)
            seconds.append(time.perf_counter() - began)
        results.append(logits.detach().sigmoid())
        print(".", end="", flush=True)
    print(f" {sum(seconds):.2f} s")
    return torch.cat(results), seconds


def draw(model, clean, adversarial, path):
    figure = Figure(figsize=(11, 3), layout="constrained")
    rows = {"original": clean, "adversarial": adversarial}
    for cells, (name, images) in zip(figure.subplots(2, len(clean)), rows.items(), strict=True):
        cells[0].set_ylabel(name)
        for cell, image, guess in zip(cells, images, model(images).argmax(1), strict=True):
            cell.imshow(image.view(8, 8), cmap="gray_r", vmin=0, vmax=1)
            cell.set(title=f"read as {guess}", xticks=[], yticks=[])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="adversarial_digits.png", help="the file to draw in")
    picture = parser.parse_args().picture
    torch.manual_seed(0)
    pixels, classes = load_digits(return_X_y=True)
    order = torch.randperm(len(classes))
    images, labels = torch.tensor(pixels / 16).float()[order], torch.tensor(classes)[order]

    print("Training", flush=True)
    model = train(images[TEST_IMAGES:], labels[TEST_IMAGES:])
    images, labels = images[:TEST_IMAGES], labels[:TEST_IMAGES]
    targets = (labels + 1) % 10

    print("Attacking, eager    ", end="")
    expected, eager_seconds = attack(attack_step, model, images, targets)
    print("Attacking, compiled ", end="")
    adversarial, seconds = attack(wholestep.compile(attack_step), model, images, targets)

    eager, compiled = statistics.median(eager_seconds), statistics.median(seconds)
    print(f"\nAccuracy on held-out digits    {(model(images).argmax(1) == labels).float().mean():.1%}")
    print(f"Attack success                 {(model(adversarial).argmax(1) == targets).float().mean():.1%}")
    print(f"Largest difference from eager  {(adversarial - expected).abs().max():.1e} of a pixel's range")
    print(f"Median step                    {eager * 1e6:.0f} us eager, {compiled * 1e6:.0f} us compiled")
    print(f"Speed-up                       {eager / compiled:.1f}x, once compiled")
    draw(model, images[:10], adversarial[:10], picture)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
