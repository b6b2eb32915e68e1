"""The rival by channel: Torch-Pruning (Fang et al. 2023), which narrows layers as they train."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from wolfling.compress import channels
from wolfling.lab.errors import InputError
from wolfling.model.channels import ChannelGroup
from wolfling.sparsity import cubic_ramp


class TorchPruning(torch.optim.AdamW):
    """AdamW that cuts channels with Torch-Pruning's graph, group norm and surgery.

    It reaches the widths that `wf.Sparsity` does, along the same cubic over the first half of the
    run. The moments of the remaining weights are carried over each cut. The model's shapes change,
    so a run cannot be resumed.

    Args:
        cuts: How many cuts there are, at equal distances.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        level: float,
        total_steps: int,
        lr: float,
        cuts: int = 25,
        weight_decay: float = 0.0,
    ) -> None:
        try:
            import torch_pruning
        except ImportError as error:
            raise InputError("This needs Torch-Pruning: pip install torch-pruning") from error
        self._library, self._model, self._level, self._done = torch_pruning, model, level, 0
        self._groups = channels(model, example).groups
        self._graph = torch_pruning.DependencyGraph().build_dependency(model, example)
        # No cut follows the first step, which the lab also takes on a model that it goes on using.
        steps = (max(2, i * total_steps // (2 * cuts)) for i in range(1, cuts + 1))
        self._progress = {step: i / cuts for i, step in enumerate(steps, 1)}
        super().__init__(model.parameters(), lr, weight_decay=weight_decay, fused=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = super().step(closure)
        self._done += 1
        if progress := self._progress.get(self._done):
            self._cut(cubic_ramp(progress))
        return loss

    def _cut(self, share: float) -> None:
        states = {name: self.state.pop(p, {}) for name, p in self._model.named_parameters()}
        for group in self._groups:
            width = group.width - round(share * (group.width - group.kept(self._level)))
            self._narrow(group, width, states)
        self.param_groups[0]["params"] = list(self._model.parameters())
        self.state.update((p, states[name]) for name, p in self._model.named_parameters())

    def _narrow(self, group: ChannelGroup, width: int, states: dict[str, Any]) -> None:
        # As in Torch-Pruning's own pruners, attention is entered through its output layer.
        reader = next(span for span in group.spans if span.reads)
        layer: Any = self._model.get_submodule(reader.tensor.removesuffix(".weight"))
        cut_inputs = self._graph.get_pruner_of_module(layer).prune_in_channels
        indices = torch.arange(layer.weight.shape[1]).view(-1, reader.block)
        if len(indices) > width:
            everything = self._graph.get_pruning_group(
                layer, cut_inputs, indices.flatten().tolist()
            )
            importance = self._library.importance.GroupMagnitudeImportance(p=2)(everything)
            weakest = importance.view(indices.shape).mean(1).argsort()[: len(indices) - width]
            part = self._graph.get_pruning_group(
                layer, cut_inputs, indices[weakest].flatten().tolist()
            )
            part.prune()
            self._carry_moments(part, states)

    def _carry_moments(self, part: Any, states: dict[str, Any]) -> None:
        paths = {layer: path for path, layer in self._model.named_modules()}
        for dependency, removed in part:
            if (layer := dependency.target.module) not in paths:
                continue
            axis = int(not self._graph.is_out_channel_pruning_fn(dependency.handler))
            for name, weight in layer.named_parameters(paths[layer], recurse=False):
                for key, moment in states[name].items():
                    if moment.ndim > axis and moment.shape[axis] > weight.shape[axis]:
                        kept = sorted(set(range(moment.shape[axis])) - set(removed))
                        states[name][key] = moment.index_select(axis, torch.tensor(kept))
