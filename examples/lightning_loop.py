"""One compiled step inside Lightning's own training loop. It needs the package pytorch-lightning.

Lightning hands `optimizer_step` a closure that runs `training_step` and backward. So compiling that one hook
gives one graph for the whole step, and the Trainer keeps its callbacks, logging, clipping and schedulers.
"""

import pytorch_lightning as lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wholestep


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 2))

    def training_step(self, batch, batch_idx):
        points, labels = batch
        loss = F.cross_entropy(self.layers(points), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    @wholestep.compile
    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)


def main():
    torch.manual_seed(0)
    points = torch.randn(2048, 2)
    labels = (points.norm(dim=1) > 1.2).long()
    model = Classifier()
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=5, gradient_clip_val=1.0, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(TensorDataset(points, labels), batch_size=64, shuffle=True))
    print(f"accuracy {(model.layers(points).argmax(1) == labels).float().mean():.3f}")
    print(wholestep.stats(model.optimizer_step))


if __name__ == "__main__":
    main()
