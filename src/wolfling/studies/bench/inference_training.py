"""Part of the suite `inference`: a training iteration of `to_sparse`'s copy, against torch's."""

import copy
import statistics
from functools import partial

import torch
from torch import Tensor, nn

import wolfling as wf
from wolfling._compat import cpu_has_bfloat16
from wolfling.lab.report import Row
from wolfling.lab.timing import seconds
from wolfling.studies.bench.inference_cases import Case, build, pruned
from wolfling.studies.bench.tables import ratio_note, speedup, time_in_turns

LEVEL = 90
"""The percentage of zeros in every linear and convolutional layer."""

_DENSE = "torch, fp32"


class Iteration:
    """Forward, backward, and a step of torch's fused AdamW."""

    def __init__(self, model: nn.Module, x: Tensor, autocast: bool = False) -> None:
        self.model, self.x, self.autocast = model.train(), x, autocast
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def __call__(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            output = self.model(self.x)
        output.float().square().mean().backward()
        self.optimizer.step()

    def megabytes(self) -> float:
        """Weigh the model's tensors, their gradients and the optimizer's state."""
        tensors = [*self.model.parameters(), *self.model.buffers()]
        tensors += [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        tensors += [part for state in self.optimizer.state.values() for part in state.values()]
        return sum(tensor.nbytes for tensor in tensors) / 1e6


def compare_training(case: Case, rounds: int) -> tuple[str, list[Row]]:
    model, x = build(case)
    model = pruned(model, LEVEL)
    sparse, name = wf.to_sparse(model, x[:1]), f"to_sparse, {LEVEL}% zeros"
    work = {_DENSE: Iteration(copy.deepcopy(model), x)}
    if x.dim() == 4:  # From here on, torch has the layout in which its convolutions are fastest.
        model = model.to(memory_format=torch.channels_last)
        work["torch, fp32, channels last"] = Iteration(copy.deepcopy(model), x)
    work[name] = Iteration(copy.deepcopy(sparse), x)
    if any(isinstance(layer, nn.Embedding) for layer in model.modules()):
        everywhere = wf.to_sparse(pruned(model, LEVEL, (nn.Embedding,)), x[:1])
        work[f"{name}, in embeddings too"] = Iteration(everywhere, x)
    if cpu_has_bfloat16():
        work["torch, bf16 autocast"] = Iteration(model, x, autocast=True)
        work[f"{name}, bf16 autocast"] = Iteration(sparse, x, autocast=True)

    times = time_in_turns({key: partial(seconds, run) for key, run in work.items()}, rounds)
    rows: list[Row] = [
        {
            "runtime": key,
            "ms": 1e3 * statistics.median(times[key]),
            "speed / torch in fp32": speedup(times[key], times[_DENSE]),
            "weights, gradients and state, MB": run.megabytes(),
        }
        for key, run in work.items()
    ]
    text = "A whole iteration with torch's fused AdamW."
    return f"{text} {ratio_note(rounds)}", rows
