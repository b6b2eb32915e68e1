"""Train under Accelerate, with bf16 autocast, accumulation and clipping, and resume."""

import tempfile

import torch
from accelerate import Accelerator
from torch import nn

import wolfling as wf


def train(folder: str, resume: bool = False) -> nn.Module:
    """Take 40 batches and save after 20, or load what was saved and take the last 20."""
    torch.manual_seed(0)
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = wf.FWAdaBound(model.parameters(), lr=3e-3, state_dtype=torch.bfloat16)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 20)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    batches = torch.randn(40, 16, 8).to(accelerator.device)

    if resume:
        accelerator.load_state(folder)
    for step in range(20 if resume else 0, 40):
        with accelerator.accumulate(model):
            inputs = batches[step]
            accelerator.backward(nn.functional.mse_loss(model(inputs), inputs[:, :1]))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if step == 19:
            accelerator.save_state(folder)
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(folder)
        train(folder, resume=True)
