"""Train inside a k-support ball under Lightning, and resume from a checkpoint."""

import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import wolfling as wf


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(inputs), inputs[:, :1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return wf.Adam(wf.sparse_groups(self, 0.9, ramp=20), lr=5e-3)


def train(folder: str, resume_from: str | None = None) -> Regression:
    torch.manual_seed(0)
    model, loader = Regression(), DataLoader(torch.randn(640, 32), batch_size=32)
    keep_all = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=4, devices=1, gradient_clip_val=1.0, callbacks=[keep_all], logger=False
    )
    trainer.fit(model, loader, ckpt_path=resume_from, weights_only=True)
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(folder)
        train(folder, resume_from=f"{folder}/epoch=0.ckpt")
