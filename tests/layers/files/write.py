"""Wrote the files beside it, when run on release 5410d0a, which folded norms into layers."""

from pathlib import Path

import torch
from torch import nn

import wolfling as wf


def build():
    """The second convolution is not pruned, so it stays dense, and its norm gives it a bias."""
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        nn.MaxPool2d(2),
        nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.Flatten(2)),
        nn.Conv1d(8, 6, 3, 2, 1, groups=2, bias=False, padding_mode="reflect"),
        nn.TransformerEncoderLayer(8, 2, 12, batch_first=True),
        nn.Sequential(nn.Flatten(), nn.Linear(48, 10), nn.BatchNorm1d(10)),
    ).eval()


if __name__ == "__main__":
    from wolfling.inference import convert

    torch.manual_seed(0)
    model, x, folder = build(), torch.randn(3, 3, 8, 8), Path(__file__).parent
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5)
        elif tensor.dim() > 1 and name != "2.0.weight":
            tensor.mul_(2 * (torch.rand(tensor.shape) < 0.3))
    convert._is_faster = lambda new, old: True
    fast = wf.to_sparse(model, x)
    print(fast)
    torch.save({"input": x, "output": fast(x)}, folder / "folded-outputs.pt")
    torch.save(fast.state_dict(), folder / "folded-state.pt")
    torch.save(fast, folder / "folded-pickle.pt")
    program = torch.export.export(fast, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "folded-program.pt2")
