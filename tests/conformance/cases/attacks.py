"""Programs that optimise an input: attacks, visualisation and attribution."""

import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from harness import case, state
from models import STEPS, Victim, correctly_classified, device, pictures
from torch import nn


@case("native")
def fgsm_over_a_range_of_epsilons(jit):
    """The caller's tensor comes back with requires_grad and a .grad; so do the model's parameters."""
    model = Victim().eval()

    @jit
    def attack(image, label, epsilon):
        image.requires_grad = True
        loss = F.nll_loss(F.log_softmax(model(image), dim=1), label)
        model.zero_grad()
        loss.backward()
        adversarial = torch.clamp(image + epsilon * image.grad.data.sign(), 0, 1)
        return adversarial, model(adversarial).argmax(dim=1, keepdim=True)

    results = []
    for epsilon in (0, 0.05, 0.1):
        results += [(attack(x, y, epsilon), state(x)) for x, y in correctly_classified(model, 3)]
    return results, state(model)


@case("whole", replay=True, max_compiles=2)
def pgd_linf_as_an_attack_object(jit):
    """The step is a callable object that flips the model's mode and restores it."""

    class PGD:
        def __init__(self, model, eps=8 / 255, alpha=2 / 255, steps=4):
            self.model, self.eps, self.alpha, self.steps = model, eps, alpha, steps

        def __call__(self, images, labels):
            was_training = self.model.training
            self.model.eval()
            images = images.clone().detach().to(next(self.model.parameters()).device)
            x = (images + torch.empty_like(images).uniform_(-self.eps, self.eps)).clamp(0, 1)
            for _ in range(self.steps):
                x.requires_grad_()
                with torch.enable_grad():
                    loss = nn.CrossEntropyLoss(reduction="sum")(self.model(x), labels)
                x = x.detach() + self.alpha * torch.sign(torch.autograd.grad(loss, [x])[0])
                x = torch.min(torch.max(x, images - self.eps), images + self.eps).clamp_(0, 1)
            self.model.train(was_training)
            return x

    model = Victim()
    attack = jit(PGD(model))
    with torch.no_grad():
        return [attack(x, y) for x, y in pictures()], state(model), [m.training for m in model.modules()]


@case("native", replay=True)
def pgd_l2_rebinds_data(jit):
    """Each call gives the perturbation new storage through .data, and zeroes its gradient in place."""
    model = Victim().eval()

    def norms(batch):
        return batch.view(batch.shape[0], -1).norm(p=2, dim=1)[:, None, None, None]

    @jit
    def step(x, y, delta, alpha=0.2, epsilon=0.5):
        loss = F.cross_entropy(model(x + delta), y)
        loss.backward()
        delta.data += alpha * delta.grad.detach() / (norms(delta.grad.detach()) + 1e-10)
        delta.data = torch.min(torch.max(delta.detach(), -x), 1 - x)
        delta.data *= epsilon / norms(delta.detach()).clamp(min=epsilon)
        delta.grad.zero_()
        return loss

    results = []
    for x, y in correctly_classified(model, 2):
        delta = torch.zeros_like(x, requires_grad=True)
        results.append(([step(x, y, delta) for _ in range(STEPS)], state(delta)))
    return results, state(model)


@case("graph")
def pgd_drops_the_examples_it_has_fooled(jit):
    """The batch shrinks as the attack succeeds: every later shape depends on values."""
    model = Victim().eval()

    @jit
    def step(x, y, adversarial, robust):
        if not robust.any():
            return 0
        active = robust.nonzero().squeeze(1)
        current = adversarial[active].clone().requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(model(current), y[active]), current)
        with torch.no_grad():
            moved = x[active] + (current + 0.02 * grad.sign() - x[active]).clamp(-0.1, 0.1)
            adversarial[active] = moved.clamp(0, 1)
            robust[active] = model(adversarial[active]).argmax(1) == y[active]
        return int(robust.sum())

    x = torch.rand(12, 3, 8, 8)
    with torch.no_grad():
        model.fc.bias -= model(x).mean(0)  # so that the classes are spread, with small margins
        y, adversarial, robust = model(x).argmax(1), x.clone(), torch.ones(12, dtype=torch.bool)
    model.fc.bias.data[y[0]] += 0.08  # and one class holds out for longer
    return [step(x, y, adversarial, robust) for _ in range(4) if robust.any()], adversarial, robust


def carlini_wagner_terms(model, w, images, labels):
    adversarial = (torch.tanh(w) + 1) / 2
    distance = F.mse_loss(adversarial, images, reduction="none").flatten(1).sum(dim=1)
    logits = model(adversarial)
    chosen = torch.zeros_like(logits).scatter_(1, labels.unsqueeze(1), 1.0)
    margin = (chosen * logits).sum(1) - ((1 - chosen) * logits - 1e4 * chosen).max(1)[0]
    return adversarial, distance, logits, torch.clamp(margin + 0.05, min=0)


@case("native", max_compiles=2, tolerance=5e-4)
def carlini_wagner_makes_its_optimizer_inside_the_step(jit):
    """One call is a whole round of the search for c, and keeps the best example so far."""
    model = Victim().eval()

    @jit
    def search(images, labels, c, best, best_distance):
        w = torch.atanh((2 * images - 1) * 0.99).detach().requires_grad_(True)
        optimizer = torch.optim.Adam([w], lr=0.2, eps=1e-4)
        ever = torch.zeros(len(images), dtype=torch.bool)
        for _ in range(5):
            adversarial, distance, logits, margin = carlini_wagner_terms(model, w, images, labels)
            optimizer.zero_grad()
            (distance + c * margin).sum().backward()
            optimizer.step()
            fooled = logits.argmax(1) != labels
            better = fooled & (distance < best_distance)
            best_distance = torch.where(better, distance.detach(), best_distance)
            best = torch.where(better.view(-1, 1, 1, 1), adversarial.detach(), best)
            ever |= fooled
        return torch.where(ever, c / 2, c * 4), best, best_distance

    ((images, labels),) = correctly_classified(model, 1)
    found, results = (torch.tensor([0.01, 0.05, 0.5, 2.0]), images.clone(), torch.full((4,), math.inf)), []
    for _ in range(STEPS):
        found = search(images, labels, *found)
        results.append(found)
    return results, state(model)


@case("graph")
def carlini_wagner_keeps_its_books_in_python(jit):
    model = Victim().eval()
    ((images, labels),) = correctly_classified(model, 1)
    w = torch.atanh((2 * images - 1) * 0.99).requires_grad_()
    optimizer = torch.optim.Adam([w], lr=0.2, eps=1e-4)
    best, best_distance, previous = np.zeros(images.shape, np.float32), [1e10] * 4, math.inf

    @jit
    def step(i):
        nonlocal previous
        adversarial, distance, logits, margin = carlini_wagner_terms(model, w, images, labels)
        loss = torch.sum(distance + 100 * margin)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for j, (size, guess) in enumerate(zip(distance.tolist(), logits.argmax(1))):
            if guess != labels[j] and size < best_distance[j]:
                best_distance[j], best[j] = size, adversarial[j].detach().cpu().numpy()
        if i % 3 == 0:
            print(f"iteration {i}: {sum(size < 1e10 for size in best_distance)} fooled")
            if loss > previous * 0.9999:
                return True
            previous = loss.item()
        return False

    return [step(i) for i in range(2 * STEPS)], best, best_distance, state(w, optimizer)


@case("whole", replay=True, max_compiles=2)
def adversarial_training(jit):
    """The attack runs inside the step, in eval mode, against the weights that the step then updates."""
    model = Victim()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=2e-4)

    @jit
    def step(x, y):
        model.eval()
        natural = F.softmax(model(x), dim=1).detach()
        adversarial = x.detach() + 0.05 * torch.randn(x.shape).to(device)
        for _ in range(3):
            adversarial.requires_grad_()
            loss = F.cross_entropy(model(adversarial), y)
            grad = torch.autograd.grad(loss, [adversarial])[0]
            adversarial = adversarial.detach() + 0.02 * grad.sign()
            adversarial = torch.clamp(adversarial, x - 0.06, x + 0.06).clamp(0.0, 1.0)
        model.train()
        optimizer.zero_grad()
        drift = F.kl_div(F.log_softmax(model(adversarial), dim=1), natural, reduction="batchmean")
        loss = F.cross_entropy(model(x), y) + 6.0 * drift
        loss.backward()
        optimizer.step()
        return loss

    return [step(x, y) for x, y in pictures()], state(model, optimizer)


@case("graph")
def feature_visualisation_with_a_forward_hook(jit):
    """The loss comes from what a hook stored; the jitter comes from Python's own generator."""
    model, features = Victim().eval().requires_grad_(False), {}
    handle = model.conv2.register_forward_hook(lambda module, inputs, output: features.update(conv2=output))
    image = torch.randn(1, 3, 8, 8, requires_grad=True)
    optimizer = torch.optim.Adam([image], lr=0.05, eps=1e-6)

    @jit
    def step(channel):
        optimizer.zero_grad()
        shifts = random.randint(-2, 2), random.randint(-2, 2)
        model(torch.roll(torch.sigmoid(image), shifts, dims=(2, 3)))
        rows, columns = image[..., 1:, :] - image[..., :-1, :], image[..., 1:] - image[..., :-1]
        loss = -features["conv2"][:, channel].mean() + 0.05 * (rows.abs().mean() + columns.abs().mean())
        loss.backward()
        optimizer.step()
        return loss

    losses = [step(channel) for channel in (2, 5) for _ in range(STEPS)]
    handle.remove()
    return losses, features["conv2"], state(image, optimizer)


@case("native", replay=True)
def integrated_gradients(jit):
    model = Victim().eval()

    @jit
    def attribute(image, target, points=6):
        baseline = image * 0
        path = torch.cat([baseline + (i + 0.5) / points * (image - baseline) for i in range(points)])
        with torch.autograd.set_grad_enabled(True):
            probabilities = model(path.requires_grad_()).softmax(-1)[:, target]
            (grads,) = torch.autograd.grad(torch.unbind(probabilities), path)
        attribution = (image - baseline) * grads.mean(0, keepdim=True)
        return attribution, attribution.abs().sum(1).amax(dim=(1, 2))

    with torch.no_grad():
        return [attribute(x, i % 2) for i, (x, _) in enumerate(pictures(8, batch=1))], state(model)
