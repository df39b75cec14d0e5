"""Real programs at toy sizes, written the way their users write them: nothing is tidied for a compiler.

A step that draws random numbers asks only for "whole": the draw itself may be left to PyTorch.
Where a parameter's true gradient is zero (a bias before a normalisation, attention's key bias), Adam
would turn rounding into a full-sized update: such a parameter is left out, frozen or given a larger eps.
"""

import copy
import math
import random
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from harness import case, raised, state
from models import STEPS, ResNet, device, mlp, pictures
from torch import nn
from torch.distributions import Categorical, Normal

# Generative models


@case("whole", replay=True, max_compiles=2)
def variational_autoencoder(jit):
    class VAE(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(36, 16, 8), mlp(4, 16, 36)

        def forward(self, x):
            mu, log_var = self.encoder(x.view(-1, 36)).chunk(2, dim=1)
            z = mu + torch.randn_like(mu) * torch.exp(0.5 * log_var) if self.training else mu
            return torch.sigmoid(self.decoder(z)), mu, log_var

    model = VAE().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    @jit
    def step(x, beta):
        model.train()
        x = x.to(device)
        optimizer.zero_grad()
        decoded, mu, log_var = model(x)
        reconstruction = F.binary_cross_entropy(decoded, x.view(-1, 36), reduction="sum")
        kl = 0.5 * torch.sum(mu.pow(2) + log_var.exp() - log_var - 1)
        loss = (reconstruction + beta * kl) / len(x)
        loss.backward()
        optimizer.step()
        return {"loss": loss.detach(), "kl": kl.detach()}

    return [step(torch.rand(6, 1, 6, 6), 0.5) for _ in range(STEPS)], state(model, optimizer)


@case("graph")
def gan_with_two_optimizers(jit):
    """One label tensor is refilled between backward passes, and statistics are read along the way."""
    generator = nn.Sequential(
        nn.ConvTranspose2d(6, 8, 4, 1, 0, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(True),
        nn.ConvTranspose2d(8, 3, 4, 2, 1, bias=False),
        nn.Tanh(),
    )
    discriminator = nn.Sequential(
        nn.utils.spectral_norm(nn.Conv2d(3, 8, 4, 2, 1, bias=False)),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(8, 1, 4, bias=False),
        nn.Sigmoid(),
    )
    opt_g = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    opt_d = torch.optim.Adam(discriminator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    criterion, history = nn.BCELoss(), []

    @jit
    def step(real):
        label = torch.full((real.size(0),), 0.9, device=device)
        fake = generator(torch.randn(real.size(0), 6, 1, 1, device=device))

        discriminator.zero_grad()
        verdict = discriminator(real).view(-1)
        criterion(verdict, label).backward()
        on_real = verdict.mean().item()
        verdict = discriminator(fake.detach()).view(-1)
        criterion(verdict, label.fill_(0.0)).backward()
        on_fake = verdict.mean().item()
        opt_d.step()

        generator.zero_grad()
        loss = criterion(discriminator(fake).view(-1), label.fill_(1.0))
        loss.backward()
        opt_g.step()
        history.append((on_real, on_fake, loss.item()))

    for real, _ in pictures():
        step(real * 2 - 1)
    return history, state(generator, discriminator, opt_g, opt_d)


@case("whole", replay=True)
def wgan_with_gradient_penalty(jit):
    """A backward pass through a backward pass; the generator moves on every second call."""
    generator = mlp(4, 16, 48)
    critic = nn.Sequential(
        nn.Conv2d(3, 6, 3, 2, 1), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(24, 1, bias=False)
    )
    opt_g = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.0, 0.9))
    opt_c = torch.optim.RMSprop(critic.parameters(), lr=1e-3, eps=1e-4)

    def sample(count):
        return generator(torch.randn(count, 4)).tanh().view(count, 3, 4, 4)

    @jit
    def step(real, train_generator):
        for p in critic.parameters():
            p.requires_grad = True
        fake = sample(len(real)).detach()
        alpha = torch.rand(len(real), 1, 1, 1).expand_as(real)
        mixed = (alpha * real + (1 - alpha) * fake).requires_grad_(True)
        score = critic(mixed)
        (slope,) = torch.autograd.grad(score, mixed, torch.ones_like(score), create_graph=True)
        penalty = ((slope.view(len(real), -1).norm(2, dim=1) - 1) ** 2).mean()
        loss = critic(fake).mean() - critic(real).mean() + 10 * penalty
        opt_c.zero_grad()
        loss.backward()
        opt_c.step()
        if train_generator:
            for p in critic.parameters():
                p.requires_grad = False
            opt_g.zero_grad()
            (-critic(sample(len(real))).mean()).backward()
            opt_g.step()
        return loss.detach(), penalty.detach()

    results = [step(torch.rand(6, 3, 4, 4), i % 2 == 1) for i in range(2 * STEPS)]
    return results, state(generator, critic, opt_g, opt_c), [p.requires_grad for p in critic.parameters()]


@case("whole", replay=True, max_compiles=2)
def diffusion_unet_with_a_moving_average(jit):
    class Stage(nn.Module):
        def __init__(self, fan_in, fan_out):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(fan_in, fan_out, 3, padding=1), nn.GroupNorm(2, fan_out)
            self.time = nn.Linear(8, 2 * fan_out)

        def forward(self, x, time):
            scale, shift = self.time(time)[:, :, None, None].chunk(2, dim=1)
            return F.silu(self.norm(self.conv(x)) * (1 + scale) + shift)

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.middle, self.last = Stage(3, 8), Stage(8, 8), Stage(16, 8)
            self.down, self.out = nn.Conv2d(8, 8, 4, 2, 1), nn.Conv2d(8, 3, 1)

        def forward(self, x, t):
            angles = t[:, None].float() * torch.exp(-math.log(1000) * torch.arange(4, device=x.device) / 4)
            time = torch.cat([angles.sin(), angles.cos()], dim=-1)
            skip = self.first(x, time)
            up = F.interpolate(self.middle(self.down(skip), time), scale_factor=2, mode="nearest")
            return self.out(self.last(torch.cat([up, skip], dim=1), time))

    model = UNet()
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-6)
    signal = torch.cumprod(1 - torch.linspace(1e-3, 0.2, 20), dim=0)

    @jit
    def step(clean):
        t = torch.randint(0, len(signal), (clean.shape[0],), device=clean.device).long()
        noise = torch.randn_like(clean)
        kept = signal.gather(-1, t).reshape(-1, *((1,) * (clean.dim() - 1)))
        loss = F.mse_loss(model(kept.sqrt() * clean + (1 - kept).sqrt() * noise, t), noise)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for slow, fast in zip(average.state_dict().values(), model.state_dict().values()):
                slow.lerp_(fast, 0.05)
        return loss.detach()

    return [step(x) for x, _ in pictures()], state(model, average, optimizer)


# Reinforcement learning


@case("native", max_compiles=3)
def ppo_with_distributions(jit):
    """Argument validation is no break, yet it still raises, before any parameter has moved.

    The minibatch is a view of a NumPy array shuffled in place, and the learning rate is set by hand.
    """
    agent = nn.ModuleDict(
        {"actor": mlp(6, 16, 3, activation=nn.Tanh), "critic": mlp(6, 16, 1, activation=nn.Tanh)}
    )
    optimizer = torch.optim.Adam(agent.parameters(), lr=3e-3, eps=1e-5)
    args = SimpleNamespace(clip=0.2, entropy=0.01, value=0.5, max_norm=0.5)
    observations, actions = torch.randn(16, 6), torch.randint(3, (16,)).float()
    old_log_probs, advantages, returns = -1.1 + 0.2 * torch.randn(16), torch.randn(16), torch.randn(16)

    @jit
    def step(rows):
        policy = Categorical(logits=agent["actor"](observations[rows]))
        log_ratio = policy.log_prob(actions.long()[rows]) - old_log_probs[rows]
        ratio, advantage = log_ratio.exp(), advantages[rows]
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = torch.min(ratio * advantage, ratio.clamp(1 - args.clip, 1 + args.clip) * advantage).mean()
        value_loss = F.mse_loss(agent["critic"](observations[rows]).view(-1), returns[rows])
        loss = args.value * value_loss - gain - args.entropy * policy.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(agent.parameters(), args.max_norm)
        optimizer.step()
        with torch.no_grad():
            return loss.detach(), norm, ((ratio - 1).abs() > args.clip).float().mean()

    order, results = np.arange(16), []
    for epoch in range(4):
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - epoch / 4)
        np.random.shuffle(order)
        results += [step(order[start : start + 8]) for start in (0, 8)]
        if epoch == 1:
            observations[order[0], 0] = math.nan
            results += [raised(step, order[:8]), state(agent, optimizer)]
            observations.nan_to_num_()
    return results, state(agent, optimizer)


@case("native", replay=True, max_compiles=2)
def dqn_with_a_target_network(jit):
    """Neither filling through a mask nor reading the loss after the last operator is a break."""
    Batch = namedtuple("Batch", "state action reward next_state done")
    online = mlp(6, 16, 16, 3)
    target = copy.deepcopy(online).eval()
    optimizer = torch.optim.AdamW(online.parameters(), lr=1e-3, amsgrad=True)

    @jit
    def step(batch):
        with torch.no_grad():
            greedy = online(batch.next_state).max(1, keepdim=True)[1]
            future = target(batch.next_state).gather(1, greedy).squeeze(1)
            future[batch.done] = 0.0
        q = online(batch.state).gather(1, batch.action.unsqueeze(1)).squeeze()
        loss = nn.SmoothL1Loss()(q, batch.reward + 0.99 * future)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(online.parameters(), 0.1)
        optimizer.step()
        return loss.item()

    losses = []
    for i in range(2 * STEPS):
        before, after = torch.randn(2, 8, 6)
        losses.append(step(Batch(before, torch.randint(3, (8,)), torch.randn(8), after, torch.rand(8) < 0.3)))
        if i % 3 == 2:
            target.load_state_dict(online.state_dict())
    return losses, state(online, target, optimizer)


@case("graph")
def sac_with_a_polyak_update(jit):
    """Three optimizers, a delayed actor, and a temperature that leaves as a float and comes back as one."""

    class Agent:
        def __init__(self):
            self.actor, self.critics = mlp(5, 16, 4), nn.ModuleList([mlp(7, 16, 1), mlp(7, 16, 1)])
            self.targets = copy.deepcopy(self.critics)
            self.log_alpha, self.alpha, self.updates = torch.zeros(1, requires_grad=True), 1.0, 0
            self.opt_actor = torch.optim.Adam(self.actor.parameters(), lr=1e-3)
            self.opt_critic = torch.optim.Adam(self.critics.parameters(), lr=1e-3)
            self.opt_alpha = torch.optim.Adam([self.log_alpha], lr=1e-2)

        def act(self, observation):
            mean, log_std = self.actor(observation).chunk(2, dim=-1)
            normal = Normal(mean, log_std.clamp(-5, 2).exp())
            raw = normal.rsample()
            log_prob = normal.log_prob(raw)
            log_prob -= 2 * (np.log(2) - raw - F.softplus(-2 * raw))
            return torch.tanh(raw), log_prob.sum(-1, keepdim=True)

        def values(self, critics, observation, action):
            return [critic(torch.cat([observation, action], 1)) for critic in critics]

        def update(self, observation, action, reward, following, done):
            self.updates += 1
            with torch.no_grad():
                next_action, log_prob = self.act(following)
                soft = torch.min(*self.values(self.targets, following, next_action)) - self.alpha * log_prob
                goal = reward + 0.99 * (1 - done) * soft
            loss = sum(F.mse_loss(q, goal) for q in self.values(self.critics, observation, action))
            self.opt_critic.zero_grad()
            loss.backward()
            self.opt_critic.step()
            if self.updates % 2 == 0:
                action, log_prob = self.act(observation)
                value = torch.min(*self.values(self.critics, observation, action))
                self.opt_actor.zero_grad()
                (self.alpha * log_prob - value).mean().backward()
                self.opt_actor.step()
                self.opt_alpha.zero_grad()
                (-self.log_alpha * (log_prob.detach() - 2)).mean().backward()
                self.opt_alpha.step()
                self.alpha = self.log_alpha.exp().item()
            for slow, fast in zip(self.targets.parameters(), self.critics.parameters()):
                slow.data.copy_(0.95 * slow.data + 0.05 * fast.data)
            return loss.item()

    agent = Agent()
    step, losses = jit(agent.update), []
    for _ in range(2 * STEPS):
        observation, following = torch.randn(2, 8, 5)
        done = (torch.rand(8, 1) < 0.2).float()
        losses.append(step(observation, torch.rand(8, 2) * 2 - 1, torch.randn(8, 1), following, done))
    seen = state(agent.actor, agent.critics, agent.targets, agent.log_alpha)
    return losses, agent.alpha, agent.updates, seen, state(agent.opt_actor, agent.opt_critic, agent.opt_alpha)


# Sequences, images, tables and equations


@case("whole")
def lstm_language_model_carries_its_hidden_state(jit):
    """Tied weights, an update by hand through .data, a decaying rate and a shorter last chunk."""

    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.drop = nn.Embedding(20, 8), nn.Dropout(0.2)
            self.lstm, self.decode = nn.LSTM(8, 8, num_layers=2, dropout=0.2), nn.Linear(8, 20)
            self.decode.weight = self.embed.weight

        def forward(self, tokens, hidden):
            out, hidden = self.lstm(self.drop(self.embed(tokens)), hidden)
            return F.log_softmax(self.decode(self.drop(out)).view(-1, 20), dim=1), hidden

    model = LanguageModel()

    @jit
    def step(tokens, targets, hidden, lr):
        model.zero_grad()
        log_probs, hidden = model(tokens, tuple(part.detach() for part in hidden))
        loss = F.nll_loss(log_probs, targets.view(-1))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-lr)
        return loss, hidden

    corpus, losses = torch.randint(20, (15, 3)), []
    for epoch in range(2):
        hidden = (torch.zeros(2, 3, 8), torch.zeros(2, 3, 8))
        for i in range(0, 14, 4):
            end = min(i + 4, 14)
            loss, hidden = step(corpus[i:end], corpus[i + 1 : end + 1], hidden, 1.0 / (1 + epoch))
            losses.append(loss)
    return losses, hidden, state(model)


class Encoder(nn.Module):
    def __init__(self, outputs, **options):
        super().__init__()
        self.embed = nn.Embedding(20, 16, padding_idx=0)
        self.register_buffer("positions", torch.randn(1, 12, 16), persistent=False)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **options)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(16, outputs)

    def forward(self, tokens, **masks):
        return self.head(self.encoder(self.embed(tokens) + self.positions[:, : tokens.size(1)], **masks))


def padded(vocabulary=20, batch=4, length=6):
    lengths = torch.randint(2, length + 1, (batch, 1))
    return torch.randint(1, vocabulary, (batch, length)) * (torch.arange(length) < lengths)


@case("native", max_compiles=2)
def transformer_encoder_with_padding_and_warm_up(jit):
    """The scheduler is stepped inside the step."""
    model = Encoder(3, dropout=0.0, activation="gelu", norm_first=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.98), eps=1e-4)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / 3, (3 / (i + 1)) ** 0.5))

    @jit
    def step(tokens, labels):
        padding = tokens.eq(0)
        scores = model(tokens, src_key_padding_mask=padding).masked_fill(padding.unsqueeze(-1), 0.0)
        pooled = scores.sum(1) / (~padding).sum(1, keepdim=True)
        loss = F.cross_entropy(pooled, labels, label_smoothing=0.1)
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss

    losses = [step(padded(), torch.randint(3, (4,))) for _ in range(2 * STEPS)]
    return losses, state(model, optimizer), schedule.get_last_lr()


@case("graph")
def transformer_encoder_with_a_causal_mask(jit):
    """Without is_causal=True, PyTorch itself reads the mask's values to see whether it is causal."""
    model = Encoder(20)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @jit
    def step(tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.size(1) - 1)
        loss = F.cross_entropy(model(tokens[:, :-1], mask=mask).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return [step(torch.randint(1, 20, (3, 7))) for _ in range(STEPS)], state(model)


@case("native", replay=True)
def resnet_with_batch_norm(jit):
    """Two epochs, each with a smaller last batch and an evaluation that uses the running statistics."""
    model, criterion = ResNet(), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)

    @jit
    def step(inputs, targets):
        inputs, targets = inputs.to(device, non_blocking=True), targets.to(device, non_blocking=True)
        optimizer.zero_grad()
        outputs = model(inputs)
        loss = criterion(outputs, targets)
        loss.backward()
        optimizer.step()
        _, predicted = torch.max(outputs.data, 1)
        return loss, predicted.eq(targets).sum()

    loader, results = pictures(3) + pictures(1, batch=3), []
    for _ in range(2):
        model.train()
        results += [step(x, y) for x, y in loader]
        schedule.step()
        model.eval()
        with torch.no_grad():
            results.append(model(loader[0][0]))
    return results, state(model, optimizer)


@case("native", max_compiles=4)
def lora_with_gradient_accumulation(jit):
    """The step is told the iteration number, which is new on every call."""

    class LoRA(nn.Module):
        def __init__(self, base, rank=2):
            super().__init__()
            self.base, self.scaling = base.requires_grad_(False), 4 / rank
            self.a = nn.Parameter(torch.randn(rank, base.in_features) / 4)
            self.b = nn.Parameter(torch.zeros(base.out_features, rank))

        def forward(self, x):
            result = self.base(x)
            result += (x.to(self.a.dtype) @ self.a.T @ self.b.T) * self.scaling
            return result

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(16).requires_grad_(False)
            self.qkv, self.out = LoRA(nn.Linear(16, 48)), LoRA(nn.Linear(16, 16))

        def forward(self, x):
            batch, length, width = x.size()
            parts = self.qkv(self.norm(x)).split(width, dim=2)
            q, k, v = (part.view(batch, length, 2, width // 2).transpose(1, 2) for part in parts)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return x + self.out(mixed.transpose(1, 2).contiguous().view(batch, length, width))

    embed, head = nn.Embedding(20, 16).requires_grad_(False), nn.Linear(16, 20).requires_grad_(False)
    model = nn.Sequential(embed, Block(), Block(), head)
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=1e-2, eps=1e-2)

    @jit
    def step(tokens, i):
        labels = tokens[:, 1:].clone()
        labels[:, :2] = -100
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), labels.reshape(-1)) / 2
        loss.backward()
        if (i + 1) % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return [(step(torch.randint(20, (3, 7)), i), state(model)) for i in range(2 * STEPS)], state(optimizer)


@case("native", replay=True, max_compiles=2)
def physics_informed_network(jit):
    """Burgers' equation with an unknown viscosity: third derivatives, and .grad piling up on the points."""
    net, log_viscosity = mlp(2, 12, 12, 1, activation=nn.Tanh), nn.Parameter(torch.tensor(-2.0))
    optimizer = torch.optim.Adam([{"params": net.parameters()}, {"params": [log_viscosity], "lr": 0.05}])
    x, t = (torch.rand(16, 1) * 2 - 1).requires_grad_(), torch.rand(16, 1, requires_grad=True)
    edge = torch.linspace(-1, 1, 8).reshape(-1, 1)

    def derivative(u, variable):
        return torch.autograd.grad(u, variable, grad_outputs=torch.ones_like(u), create_graph=True)[0]

    @jit
    def step():
        optimizer.zero_grad()
        u = net(torch.cat([x, t], dim=1))
        u_x = derivative(u, x)
        residual = derivative(u, t) + u * u_x - torch.exp(log_viscosity) * derivative(u_x, x)
        initial = net(torch.hstack([edge, torch.zeros_like(edge)])) + torch.sin(np.pi * edge)
        loss = torch.mean(residual**2) + torch.mean(initial**2)
        loss.backward()
        optimizer.step()
        return loss

    return [step() for _ in range(STEPS)], state(net, log_viscosity, x, t, optimizer)


@case("native", replay=True, max_compiles=2)
def matrix_factorisation(jit):
    """Rows repeat within a batch, and Adam keeps moving the rows that a batch does not touch."""
    users, items, bias = nn.Embedding(12, 6), nn.Embedding(30, 6), nn.Embedding(30, 1)
    model = nn.ModuleList([users, items, bias])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    def score(user, item):
        return (users(user) * items(item)).sum(-1) + bias(item).squeeze()

    @jit
    def step(triples):
        user, liked, ignored = triples[:, 0], triples[:, 1], triples[:, 2]
        loss = -F.logsigmoid(score(user, liked) - score(user, ignored)).mean()
        loss += 1e-2 * (users.weight[user].norm(2).pow(2) + items.weight[liked].norm(2).pow(2)) / len(user)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    def triples():
        columns = [torch.randint(12, (16,)), torch.randint(15, (16,)), torch.randint(15, 30, (16,))]
        return torch.stack(columns, dim=1)

    return [step(triples()) for _ in range(STEPS)], state(model, optimizer)


# Hugging Face models, with random weights


def fine_tune(jit, model, batches):
    random.seed(0)  # the library's first import draws from Python's generator
    decayed = [p for p in model.parameters() if p.requires_grad and p.dim() >= 2]
    others = [p for p in model.parameters() if p.requires_grad and p.dim() < 2]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, eps=1e-4)
    model.train()

    @jit
    def step(batch):
        batch = {name: value.to(model.device) for name, value in batch.items()}
        outputs = model(**batch)
        outputs.loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return outputs.loss.detach(), outputs.logits.detach()

    return [step(batch) for batch in batches], state(model, optimizer)


def texts():
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 40, (STEPS, 2, 8))]


@case("whole", needs=("transformers",))
def hugging_face_gpt2(jit):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 40, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return fine_tune(jit, GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=2)), texts())


@case("graph", needs=("transformers",))
def hugging_face_bert_with_padding(jit):
    """The library reads the attention mask to see whether it can be dropped; in one batch it can."""
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=40, num_labels=3, **sizes))
    for layer in model.bert.encoder.layer:
        layer.attention.self.key.bias.requires_grad_(False)
    rows = [padded(40), padded(40), padded(40), torch.randint(1, 40, (4, 6)), padded(40)]
    batches = [
        {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": torch.randint(3, (4,))}
        for ids in rows
    ]
    return fine_tune(jit, model, batches)


@case("native", needs=("transformers",))
def hugging_face_llama(jit):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=40, num_key_value_heads=2, max_position_embeddings=16, **sizes)
    return fine_tune(jit, LlamaForCausalLM(config), texts())
