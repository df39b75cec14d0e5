"""diffusers: a small U-Net learns to predict the noise that a scheduler adds."""

import time

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup

torch.manual_seed(0)
blocks = {
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}
model = UNet2DModel(16, 1, 1, layers_per_block=1, block_out_channels=(32, 64), **blocks)
scheduler, optimizer = DDPMScheduler(), torch.optim.AdamW(model.parameters(), lr=1e-4)
rates = get_cosine_schedule_with_warmup(optimizer, 50, 600)

began, losses = time.perf_counter(), []
for images in torch.rand(600, 8, 1, 16, 16):
    noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
    loss = F.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    rates.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(time.perf_counter() - began, sum(losses[:60]))
