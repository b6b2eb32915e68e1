"""Blocks, fixed zeros and a rollback under FSDP2, whose shards here end inside blocks."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from support import noise
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import wolfling as wf

CASES = [wf.Sparsity(0.7, 4, by="block"), wf.Sparsity(0.7, 4), "fixed"]


def train(sparsity, wrap=lambda model: model):
    torch.manual_seed(0)
    model = nn.Sequential(nn.ConvTranspose1d(22, 18, 3), nn.Tanh(), nn.Conv1d(18, 22, 3)).double()
    model = wrap(wf.prune(model, 0.3))
    optimizer = wf.AdamW(model, lr=0.05, sparsity=sparsity)
    for step in range(5):
        if step == 1:
            saved = copy.deepcopy(model.state_dict())
        elif step == 3:
            model.load_state_dict(saved)
        optimizer.zero_grad()
        inputs = noise((4, 22, 5), step, torch.float64)
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
    return [x.full_tensor() if isinstance(x, DTensor) else x.detach() for x in model.parameters()]


def compare(rank, folder):
    """Each of two forked processes runs this."""
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for sparsity in CASES:
        sharded = train(sparsity, lambda model: fully_shard(model, mesh=mesh))
        torch.testing.assert_close(sharded, train(sparsity), rtol=1e-4, atol=1e-6)
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="It forks.")
def test_shards_give_the_single_processs_weights(tmp_path):
    for sparsity in CASES:  # So that the children inherit the compiled kernels.
        train(sparsity)
    torch.multiprocessing.start_processes(compare, (tmp_path,), nprocs=2, start_method="fork")
