"""What each process of `test_distributed` runs. It saves its results for the test to judge."""

import copy
import sys
from contextlib import nullcontext
from functools import partial

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import SETS, noise
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import wolfling as wf

SMOOTH = {"lr": 0.05, "momentum": 0.9}
CASES = {
    "FWAdaBound": (wf.FWAdaBound, {}),
    "GSAdam": (wf.GSAdam, {"normalize": True, "lr": 0.01}),
    "NAdam, bf16": (wf.NAdam, {"state_dtype": torch.bfloat16}),
    "FWAdaBound, int8": (wf.FWAdaBound, {"state_dtype": torch.int8}),
    "FWAdaBound, ball": (wf.FWAdaBound, {"constraint": wf.L2Ball(scale=0.9, ramp=2)}),
    "Adam, projected": (wf.Adam, {"constraint": wf.L1Ball(scale=0.9), "method": "project"}),
    "Muon": (wf.Muon, {}),
    "SpectralFWAdaBound": (wf.SpectralFWAdaBound, {}),
    "clipped": (wf.AdamW, {"max_grad_norm": 0.1, "ema": 0.9, "lr": 0.01, "eps": 0.01}),
    "sparse": (wf.AdamW, {"sparsity": wf.Sparsity(0.7, 6, min_size=0), "lr": 0.01}),
    "sparse, uniform": (wf.SGD, {"sparsity": wf.Sparsity(0.5, 0, min_size=0, uniform=True)}),
    "SFW": (wf.SFW, {"constraint": SETS["KSupport"]()}),
    **{name: (wf.SGD, SMOOTH | {"constraint": make()}) for name, make in SETS.items()},
}
RESUMED = [
    "sparse",
    "Muon",
    "SpectralFWAdaBound",
    "FWAdaBound",
    "NAdam, bf16",
    "KSupport",
    "SpectralKSupport",
]
TRAININGS = {
    2: [("ddp", name) for name in [*RESUMED, "FWAdaBound, int8", "clipped"]]
    + [("zero", name) for name in CASES],
    3: [("fsdp", name) for name in CASES],
}
"""What each number of processes runs. DDP hides itself from an optimizer, so it needs few cases."""


def network():
    """Its shards are uneven, and over three processes some are empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).double()


def train(model, optimizer, steps, rank=0, world=1):
    for step in steps:
        optimizer.zero_grad()
        rows = noise((12, 7), step, torch.float64)[rank::world]
        nn.functional.mse_loss(model(rows[:, :5]), rows[:, 5:]).backward()
        optimizer.step()
    return joined(model.parameters())


def joined(tensors):
    unsharded = (x.full_tensor() if isinstance(x, DTensor) else x for x in tensors)
    return torch.cat([x.detach().flatten() for x in unsharded])


def single(name, steps):
    cls, options = CASES[name]
    return train(model := network(), cls(model.parameters(), **options), range(steps))


def sharded_network():
    return fully_shard(network(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def ddp(run, cls, options):
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    return run(model, cls(model.parameters(), **options), range(4))


def zero(run, cls, options):
    """Halfway, a new optimizer takes over from a consolidated checkpoint."""
    model = DistributedDataParallel(network())
    first, second = (ZeroRedundancyOptimizer(model.parameters(), cls, **options) for _ in range(2))
    run(model, first, range(2))
    first.consolidate_state_dict()
    saved = [copy.deepcopy(first.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    second.load_state_dict(*saved)
    return run(model, second, range(2, 4))


def fsdp(run, cls, options):
    model = sharded_network()
    return run(model, cls(model.parameters(), **options), range(4))


def state_of(model, optimizer):
    weights, state = get_state_dict(model, optimizer)
    return {"model_state_dict": weights, "optim_state_dict": state}


def checkpointed(run, name, folder):
    """Two processes take 2 steps and save. Three load that, with other options, and take 2 more."""
    (cls, options), model = CASES[name], sharded_network()
    if dist.get_world_size() == 2:
        run(model, optimizer := cls(model.parameters(), **options), range(2))
        dcp.save(state_of(model, optimizer), checkpoint_id=folder)
        return None
    optimizer = cls(model.parameters(), **options | {"lr": 0.5})
    dcp.load(saved := state_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(model, optimizer, **saved)
    return run(model, optimizer, range(2, 4))


def inspected(run):
    """The diagnosis of a sharded ball, the back ends of a box, and a NaN in one shard."""
    model = sharded_network()
    run(model, boxed := wf.FWAdaBound(model.parameters(), lr=0), range(2))
    run(model, ball := wf.SGD(model.parameters(), constraint=wf.L2Ball(), **SMOOTH), range(2))
    diagnoses = [vars(one) for one in wf.diagnose(ball)]
    if dist.get_rank() == 0:
        model[0].weight.grad.to_local()[0, 0] = torch.nan
    return {"backends": list(boxed.backends()), "diagnoses": diagnoses, "nan": outcome(ball.step)}


def removing(run, wrap=lambda model: model, folder=None):
    """Remove channels. With a folder, a new optimizer takes over halfway, from a checkpoint."""
    model = network()
    found = wf.channels(model, torch.ones(2, 5, dtype=torch.float64))
    sparsity, model = wf.Sparsity(0.6, 6, by=found, min_size=0), wrap(model)
    run(model, optimizer := wf.AdamW(model.parameters(), sparsity=sparsity), range(1))
    if folder:
        dcp.save(state_of(model, optimizer), checkpoint_id=folder)
        model.zero_grad()  # With gradients there, torch would give the new optimizer no state.
        optimizer = wf.AdamW(model.parameters(), sparsity=sparsity)
        dcp.load(saved := state_of(model, optimizer), checkpoint_id=folder)
        set_state_dict(model, optimizer, **saved)
    return run(model, optimizer, range(1, 4))


def averaging(run, model):
    """Evaluate the weights and then their average, in the middle of a run."""
    optimizer, x = wf.SGD(model.parameters(), lr=0.1, ema=0.9), noise((3, 5), 0, torch.float64)
    run(model, optimizer, range(3))
    with torch.no_grad():
        plain = model(x)
        with optimizer.averaged(model):
            averaged = model(x)
    return plain, averaged, run(model, optimizer, range(3, 5))


def compressing(wrap, rank=0, world=1, bits=None):
    """The gradient of a network that is large enough to have its activations compressed."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 2)))
    with wf.compress_activations(model, bits) if bits else nullcontext():
        model(noise((120, 5), 0)[rank::world]).square().mean().backward()
    return joined(param.grad for param in model.parameters())


def outcome(function, *args):
    try:
        return function(*args)
    except (RuntimeError, ValueError) as error:
        return str(error)


def main(folder):
    """Start three processes. Where they can be forked, they share these slow imports."""
    method = "fork" if sys.platform == "linux" else "spawn"
    torch.multiprocessing.start_processes(take_part, (folder,), 3, start_method=method)


def take_part(rank, folder):
    """Two processes work together, and then the third joins them."""
    torch.set_num_threads(1)
    for world in (2, 3):
        if rank < world:
            work(rank, world, folder)


def work(rank, world, folder):
    store = dist.FileStore(f"{folder}/store{world}", world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    run = partial(train, rank=rank, world=world)
    ways = {"ddp": ddp, "zero": zero, "fsdp": fsdp}
    results = {(way, name): outcome(ways[way], run, *CASES[name]) for way, name in TRAININGS[world]}
    results |= {("resumed", name): checkpointed(run, name, f"{folder}/{name}") for name in RESUMED}
    shard = partial(fully_shard, mesh=init_device_mesh("cpu", (world,)))
    results["channels"] = [
        removing(run, DistributedDataParallel),
        removing(run, shard, f"{folder}/channels{world}"),
    ]
    wraps = DistributedDataParallel, shard
    results["compressed"] = [compressing(wrap, rank, world, bits=8) for wrap in wraps]
    results["averaged"] = averaging(run, sharded_network())
    results["inspected"] = inspected(run)
    results["early"] = outcome(wf.step_in_backward, wf.SGD(network().parameters()))
    torch.save(results, f"{folder}/{world}-{rank}.pt")
    dist.destroy_process_group()
