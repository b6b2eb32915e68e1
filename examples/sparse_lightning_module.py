"""Train a model to 90% sparsity under Lightning, and keep its best checkpoint."""

import math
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

    def validation_step(self, inputs: torch.Tensor) -> None:
        loss = self.training_step(inputs)
        # A model from the first half of the run is not sparse enough to count as the best.
        is_sparse = 2 * self.global_step >= self.trainer.estimated_stepping_batches
        self.log("sparse_loss", loss if is_sparse else math.inf)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Lightning's count allows for accumulation, several devices and max_steps.
        sparsity = wf.Sparsity(0.9, int(self.trainer.estimated_stepping_batches))
        return wf.AdamW(self, lr=1e-2, sparsity=sparsity)


def train(folder: str, resume_from: str | None = None) -> lightning.Trainer:
    torch.manual_seed(0)
    model = Regression()
    loaders = [DataLoader(torch.randn(count, 32), batch_size=32) for count in (600, 64)]
    checkpoints = ModelCheckpoint(folder, "{epoch}", monitor="sparse_loss", save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=6, accumulate_grad_batches=2, devices=1, callbacks=[checkpoints], logger=False
    )
    trainer.fit(model, *loaders, ckpt_path=resume_from, weights_only=True)
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        best = train(folder).checkpoint_callback.best_model_path
        wf.summary(Regression.load_from_checkpoint(best, weights_only=True))
