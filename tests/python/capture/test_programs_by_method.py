"""Ways to train: adversaries, meta-learning, reinforcement, self-supervision and hand-made updates."""

import copy
import math

import torch
import torch.distributions as D
import torch.nn.functional as F
from support.eager import program
from support.steps import adam, descend, labels, minimising, mlp
from torch import nn, optim


@program
def test_dcgan_with_r1_and_path_length_penalties():
    maker = nn.Sequential(
        nn.ConvTranspose2d(4, 6, 4, bias=False),
        nn.BatchNorm2d(6),
        nn.ReLU(True),
        nn.ConvTranspose2d(6, 2, 4, 2, 1),
        nn.Tanh(),
    )
    critic = nn.Sequential(
        nn.utils.spectral_norm(nn.Conv2d(2, 4, 4, 2, 1)),
        nn.LeakyReLU(0.2, True),
        nn.Conv2d(4, 1, 4),
        nn.Flatten(0),
    )
    makers, critics = adam(maker), adam(critic)

    def step():
        real, noise = torch.randn(5, 2, 8, 8, requires_grad=True), torch.randn(5, 4, 1, 1, requires_grad=True)
        fake, score = maker(noise), critic(real)
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        penalty = slope.pow(2).flatten(1).sum(1).mean()
        first = descend(
            critics, F.softplus(-score).mean() + F.softplus(critic(fake.detach())).mean() + penalty
        )
        (path,) = torch.autograd.grad((fake * torch.randn_like(fake)).sum(), noise, create_graph=True)
        critic.requires_grad_(False)
        second = descend(makers, -critic(fake).mean() + (path.norm(dim=1) - 1).square().mean())
        critic.requires_grad_(True)
        return first, second

    return step, maker, critic, makers, critics


@program
def test_gan_that_refills_its_labels():
    maker, critic = mlp(3, 6, 4), nn.Sequential(mlp(4, 6, 1), nn.Sigmoid())
    makers, critics, label = adam(maker), adam(critic), torch.empty(5)

    def step():
        critic.zero_grad()
        F.binary_cross_entropy(critic(torch.randn(5, 4)).view(-1), label.fill_(1)).backward()
        fake = maker(torch.randn(5, 3))
        F.binary_cross_entropy(critic(fake.detach()).view(-1), label.fill_(0)).backward()
        critics.step()
        for p in critic.parameters():
            p.data.clamp_(-0.3, 0.3)
        return descend(makers, F.binary_cross_entropy(critic(fake).view(-1), label.fill_(1)))

    return step, maker, critic, label


@program
def test_maml_with_functional_call():
    model = nn.Sequential(
        nn.Conv2d(1, 3, 3, bias=False),
        nn.BatchNorm2d(3, track_running_stats=False),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(12, 3),
    )

    def loss():
        fast = dict(model.named_parameters())
        for _ in range(2):
            inner = F.cross_entropy(
                torch.func.functional_call(model, fast, torch.randn(6, 1, 6, 6)), labels(3, 6)
            )
            grads = torch.autograd.grad(inner, fast.values(), create_graph=True)
            fast = {name: p - 0.1 * g for (name, p), g in zip(fast.items(), grads)}
        return F.cross_entropy(torch.func.functional_call(model, fast, torch.randn(6, 1, 6, 6)), labels(3, 6))

    return minimising(loss, model)


@program
def test_reptile_with_state_dicts():
    model = mlp(2, 5, 1)

    def step():
        before = {name: value.clone() for name, value in model.state_dict().items()}
        inner = optim.SGD(model.parameters(), 0.1, momentum=0.5)
        for _ in range(2):
            descend(inner, F.l1_loss(model(torch.randn(4, 2)), torch.randn(4, 1)))
        after = model.state_dict()
        model.load_state_dict({name: old + 0.5 * (after[name] - old) for name, old in before.items()})

    return step, model


@program
def test_prototypical_network():
    model = nn.Sequential(mlp(4, 5), nn.Tanh())

    def loss():
        centres = model(torch.randn(3, 2, 4)).mean(1)
        return F.cross_entropy(-(torch.cdist(model(torch.randn(6, 4)), centres) ** 2), labels(3, 6))

    return minimising(loss, model)


@program
def test_actor_critic_with_advantages():
    actor, critic = mlp(4, 6, 3), mlp(4, 6, 1)

    def loss():
        states, rewards, done = torch.randn(6, 2, 4), torch.randn(5, 2), torch.rand(5, 2) < 0.2
        values = critic(states).squeeze(-1)
        with torch.no_grad():
            advantages, last = torch.zeros_like(rewards), 0
            for t in reversed(range(5)):
                alive = 1.0 - done[t].float()
                advantages[t] = last = (
                    rewards[t] + 0.9 * values[t + 1] * alive - values[t] + 0.8 * alive * last
                )
            returns = advantages + values[:-1]
        policy, old = D.Categorical(logits=actor(states[:-1])), D.Categorical(probs=torch.rand(5, 2, 3))
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = (policy.log_prob(labels(3, 5, 2)) * advantages).mean() + 0.01 * policy.entropy().mean()
        return F.smooth_l1_loss(values[:-1], returns) - gain + D.kl_divergence(old, policy).mean()

    return minimising(loss, actor, critic)


@program
def test_squashed_gaussian_policy():
    actor = mlp(4, 6, 4)

    def loss():
        mean, log_std = actor(torch.randn(5, 4)).chunk(2, -1)
        base = D.Independent(D.Normal(mean, log_std.clamp(-5, 2).exp()), 1)
        policy = D.TransformedDistribution(base, [D.TanhTransform(cache_size=1)])
        action = policy.rsample()
        return (policy.log_prob(action) - action.sum(-1)).mean() + base.log_prob(base.sample()).mean()

    return minimising(loss, actor)


@program
def test_likelihoods_of_many_distributions():
    model = mlp(4, 6, 6)

    def loss():
        out, x = model(torch.randn(5, 4)), torch.rand(5, 1) * 0.8 + 0.1
        a, b = F.softplus(out).chunk(2, -1)
        mixture = D.MixtureSameFamily(D.Categorical(logits=a), D.Normal(a, b))
        terms = [
            kind(a, b).log_prob(x)
            for kind in (D.Beta, D.Gamma, D.Laplace, D.LogNormal, D.Cauchy, D.Weibull, D.StudentT)
        ]
        terms += [
            D.Bernoulli(logits=a).log_prob(x.round()),
            D.Poisson(a).log_prob((x * 5).floor()),
            mixture.log_prob(x[:, 0]),
        ]
        terms += [
            D.Dirichlet(a).entropy(),
            D.kl_divergence(D.Beta(a, b), D.Beta(b, a)),
            D.OneHotCategorical(logits=a).log_prob(F.one_hot(labels(3, 5), 3)),
        ]
        return -sum(term.mean() for term in terms)

    return minimising(loss, model)


@program
def test_distributional_q_learning():
    online = mlp(4, 6, 10)
    target, support = copy.deepcopy(online), torch.linspace(-2, 2, 5)

    def loss():
        rows = torch.arange(6)
        with torch.no_grad():
            future = target(torch.randn(6, 4)).view(6, 2, 5).softmax(-1)
            future = future[rows, (future * support).sum(2).argmax(1)]
            place = (torch.randn(6, 1) + 0.9 * support).clamp(-2, 2) + 2
            low, high = place.floor().long(), place.ceil().long()
            wanted, offset = torch.zeros(6, 5), torch.linspace(0, 25, 6).long().unsqueeze(1)
            wanted.view(-1).index_add_(0, (low + offset).view(-1), (future * (high - place)).view(-1))
            wanted.view(-1).index_add_(0, (high + offset).view(-1), (future * (place - low)).view(-1))
        return (
            -(wanted * online(torch.randn(6, 4)).view(6, 2, 5).log_softmax(-1)[range(6), labels(2, 6)])
            .sum(1)
            .mean()
        )

    return minimising(loss, online)


@program
def test_natural_gradient_by_conjugate_gradients():
    policy = mlp(3, 4, 2)
    weights = list(policy.parameters())

    def flat(loss, **options):
        return torch.cat([g.reshape(-1) for g in torch.autograd.grad(loss, weights, **options)])

    def step():
        logs = policy(torch.randn(8, 3)).log_softmax(1)
        r = flat((logs[:, 0] * torch.randn(8)).mean(), retain_graph=True)
        slope = flat(F.kl_div(logs, logs.detach(), reduction="batchmean", log_target=True), create_graph=True)
        x, p = torch.zeros_like(r), r.clone()
        for _ in range(2):
            product, length = flat(slope @ p, retain_graph=True) + 0.1 * p, r.dot(r)
            alpha = length / p.dot(product)
            x += alpha * p
            r -= alpha * product
            p = r + r.dot(r) / length * p
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights) + 0.1 * x, weights)

    return step, policy


@program
def test_momentum_contrast_with_a_queue():
    query = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))
    key, queue, at = copy.deepcopy(query), torch.randn(3, 8), torch.zeros(1, dtype=torch.long)
    optimizer = adam(query)

    def step():
        x = torch.randn(4, 4)
        q = F.normalize(query(x))
        with torch.no_grad():
            for ours, theirs in zip(query.parameters(), key.parameters()):
                theirs.data = theirs.data * 0.9 + ours.data * 0.1
            order = torch.randperm(4)
            k = F.normalize(key(x[order]))[torch.argsort(order)]
        logits = torch.cat([torch.einsum("nc,nc->n", [q, k]).unsqueeze(-1), q @ queue.clone().detach()], 1)
        logits /= 0.5
        start = int(at)
        queue[:, start : start + 4] = k.T
        at[0] = (start + 4) % 8
        return descend(optimizer, F.cross_entropy(logits, torch.zeros(4, dtype=torch.long)))

    return step, query, key, queue, at


@program
def test_contrastive_and_redundancy_losses():
    model = mlp(4, 6, 4)

    def loss():
        a, b, c = model(torch.randn(3, 5, 4))
        both = torch.cat([a, b])
        alike = F.cosine_similarity(both[:, None], both[None], dim=-1)
        alike.fill_diagonal_(-math.inf)
        cross = a.T @ b
        cross.div_(5)
        twins = (
            torch.diagonal(cross).add_(-1).pow_(2).sum()
            + cross.flatten()[:-1].view(3, 5)[:, 1:].flatten().pow_(2).sum()
        )
        pairs = (
            F.triplet_margin_loss(a, b, c)
            + F.cosine_embedding_loss(a, b, torch.ones(5))
            + F.margin_ranking_loss(a, b, c.sign())
        )
        return F.cross_entropy(alike, torch.arange(10).roll(5)) + twins + pairs

    return minimising(loss, model)


@program
def test_vector_quantiser_with_moving_averages():
    encoder, decoder, book, counts = (
        mlp(4, 3),
        mlp(3, 4),
        nn.Embedding(5, 3).requires_grad_(False),
        torch.ones(5),
    )

    def loss():
        x = torch.randn(8, 4)
        z = encoder(x)
        nearest = (
            z.pow(2).sum(1, keepdim=True) - 2 * z @ book.weight.t() + book.weight.pow(2).sum(1)
        ).argmin(1)
        chosen, code = F.one_hot(nearest, 5).type_as(z), book(nearest)
        counts.mul_(0.9).add_(chosen.sum(0), alpha=0.1)
        book.weight.data.lerp_(chosen.t() @ z.detach() / counts[:, None], 0.1)
        soft = F.gumbel_softmax(z, hard=True)
        return F.mse_loss(decoder(z + (code - z).detach() + soft), x) + F.mse_loss(z, code)

    return *minimising(loss, encoder, decoder), book, counts


@program
def test_sharpness_aware_with_batch_norm():
    model = nn.Sequential(
        nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6, momentum=None), nn.GELU(), nn.Linear(6, 3)
    )
    optimizer = optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01)

    def step():
        x, y = torch.randn(8, 4), labels(3, 8)
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            size = torch.norm(torch.stack([p.grad.norm(p=2) for p in model.parameters()]), p=2)
            old = [p.data.clone() for p in model.parameters()]
            for p in model.parameters():
                p.add_(p.grad * (0.05 / (size + 1e-12)).to(p))
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for p, value in zip(model.parameters(), old):
            p.data = value
        optimizer.step()
        optimizer.zero_grad()

    return step, model, optimizer


class Lamb(optim.Optimizer):
    """With gradient centralisation, Lion's sign, and a slow copy of the weights as in Lookahead."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state, grad = self.state[p], p.grad
                if not state:
                    state.update(step=0, mean=torch.zeros_like(p), slow=p.clone())
                state["step"] += 1
                if grad.dim() > 1:
                    grad.add_(-grad.mean(dim=tuple(range(1, grad.dim())), keepdim=True))
                update = state["mean"].mul_(0.9).add_(grad, alpha=0.1).div(1 - 0.9 ** state["step"])
                ratio = torch.where(p.norm() > 0, p.norm() / update.norm(), torch.ones(()))
                p.addcmul_(update, ratio.clamp(max=10), value=-group["lr"]).sub_(update.sign_(), alpha=1e-3)
                if state["step"] % 2 == 0:
                    p.copy_(state["slow"].lerp_(p, 0.5))


@program
def test_a_home_made_optimizer_over_channels_last_weights():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        nn.SiLU(True),
        nn.Conv2d(4, 4, 3, groups=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    ).to(memory_format=torch.channels_last)
    optimizer = Lamb(model.parameters())

    def step():
        images = labels(256, 4, 6, 6, 3).to(torch.uint8).permute(0, 3, 1, 2).float().div_(255)
        return descend(optimizer, F.cross_entropy(model(images), labels(3, 4)))

    return step, model, optimizer


@program
def test_hutchinson_curvature_from_backward_with_a_graph():
    model = mlp(3, 4, 1)
    weights = list(model.parameters())

    def step():
        model(torch.randn(5, 3)).square().mean().backward(create_graph=True)
        probes = [torch.randint_like(p, 2) * 2 - 1 for p in weights]
        products = torch.autograd.grad([p.grad for p in weights], weights, probes)
        for p, product in zip(weights, products):
            p.data.addcdiv_(p.grad.detach(), product.abs() + 1, value=-0.1)
            p.grad = None

    return step, model


@program
def test_gradient_surgery_between_tasks():
    trunk, heads = mlp(3, 4, 4), nn.ModuleList([mlp(4, 1), mlp(4, 1)])
    optimizer = adam(trunk, heads)

    def step():
        shared, grads = trunk(torch.randn(5, 3)), []
        for head in heads:
            trunk.zero_grad()
            head(shared).square().mean().backward(retain_graph=True)
            grads.append(torch.cat([p.grad.flatten() for p in trunk.parameters()]))
        a, b = grads
        merged = a + b - (a @ b).clamp(max=0) * (a / (a @ a) + b / (b @ b))
        for p, part in zip(trunk.parameters(), merged.split([p.numel() for p in trunk.parameters()])):
            p.grad = part.view_as(p)
        nn.utils.clip_grad_norm_(trunk.parameters(), 0.1, norm_type=math.inf)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return step, trunk, heads, optimizer
