"""Trains a digits classifier on several ranks. The decorator is all that wholestep adds.

torchrun --standalone --nproc-per-node 2 data_parallel.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import wholestep

dist.init_process_group("gloo")
torch.manual_seed(0)

digits = load_digits()
images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
training = TensorDataset(images[:1500], labels[:1500])
sampler = DistributedSampler(training)
loader = DataLoader(training, batch_size=50, sampler=sampler)

model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)


@wholestep.compile
def step(x: Tensor, y: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    total = loss.detach()
    dist.all_reduce(total)
    return total / dist.get_world_size()


for epoch in range(10):
    sampler.set_epoch(epoch)
    losses = torch.stack([step(x, y) for x, y in loader])
    if dist.get_rank() == 0:
        print(f"epoch {epoch + 1}: loss {losses.mean():.3f}")

if dist.get_rank() == 0:
    accuracy = (model.module(images[1500:]).argmax(1) == labels[1500:]).float().mean()
    stats = wholestep.stats(step)
    print(f"accuracy {accuracy:.1%}; graphs {stats.graphs}, breaks {len(stats.breaks)}")
dist.destroy_process_group()
