"""PPO learns to steer a puck to the origin. Acting and updating are each one compiled step."""

import argparse

import torch
from torch import nn
from torch.distributions import Normal

import wholestep

PUCKS, HORIZON, MINIBATCH, EPOCHS = 64, 32, 256, 4
DISCOUNT, SMOOTHING, CLIP = 0.95, 0.9, 0.2


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def move(state, force):
    """The environment: returns the next state and the reward."""
    position, velocity = state.chunk(2, 1)
    velocity = 0.9 * velocity + 0.3 * force.clamp(-1, 1)
    position = position + 0.2 * velocity
    return torch.cat([position, velocity], 1), -0.1 * position.norm(dim=1)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.log_std = network(2), network(1), nn.Parameter(torch.zeros(2))
        self.optimizer = torch.optim.Adam(self.parameters(), lr=2e-3, eps=1e-5)

    def judge(self, state):
        return Normal(self.actor(state), self.log_std.exp()), self.critic(state).squeeze(1)

    @wholestep.compile(fullgraph=True)
    @torch.no_grad()
    def act(self, state):
        policy, value = self.judge(state)
        action = policy.rsample()
        return action, policy.log_prob(action).sum(1), value

    @wholestep.compile(fullgraph=True)
    def update(self, state, action, old_log_prob, advantage, target):
        policy, value = self.judge(state)
        ratio = (policy.log_prob(action).sum(1) - old_log_prob).exp()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = torch.min(advantage * ratio, advantage * ratio.clamp(1 - CLIP, 1 + CLIP)).mean()
        self.optimizer.zero_grad()
        (0.5 * (value - target).square().mean() - gain).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        self.optimizer.step()


def play(agent):
    """One episode for each puck. Returns the arguments of `update`, and the mean return."""
    state, history = torch.randn(PUCKS, 4), []
    for _ in range(HORIZON):
        action, log_prob, value = agent.act(state)
        following, reward = move(state, action)
        history.append((state, action, log_prob, value, reward))
        state = following
    rows, advantage, next_value = [], 0, agent.act(state)[2]
    for state, action, log_prob, value, reward in reversed(history):
        advantage = reward + DISCOUNT * (next_value + SMOOTHING * advantage) - value
        rows.append((state, action, log_prob, advantage, advantage + value))
        next_value = value
    return [torch.cat(column) for column in zip(*rows, strict=True)], sum(row[-1] for row in history).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    agent = Agent()
    for number in range(1, rounds + 1):
        columns, earned = play(agent)
        for _ in range(EPOCHS):
            for rows in torch.randperm(PUCKS * HORIZON).split(MINIBATCH):
                agent.update(*(column[rows] for column in columns))
        if number % 10 == 0 or number in (1, rounds):
            print(f"round {number}: return {earned:.2f}", flush=True)
    print(wholestep.stats(agent.act), wholestep.stats(agent.update), sep="\n")


if __name__ == "__main__":
    main()
