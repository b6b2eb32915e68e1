"""One step of a task, which finds mistakes before any long run."""

import torch

from wolfling.lab.contenders import MakeOptimizer, build_optimizer
from wolfling.lab.errors import InputError
from wolfling.lab.fingerprint import fingerprint
from wolfling.lab.scores import Tally
from wolfling.lab.store import Settings
from wolfling.lab.task import Batches, Loader, Task
from wolfling.lab.training import check_device, seed_generators


class DryRun:
    """A task's model with one batch's gradients.

    Attributes:
        example: The inputs of that batch.
        settings: The task's recipe, with a fingerprint of its code, its model and all its data.
    """

    def __init__(self, task: Task, device: str) -> None:
        check_device(device)
        self.task = task
        parts = (task.train, task.validation, task.test)
        seed_generators(0, loader=task.train)
        self.model = task.model().to(device)
        self._check_is_fresh()
        inputs, targets = (tensor.to(device) for tensor in _pair(next(iter(task.train), ())))
        self.example = inputs
        loss = task.loss(outputs := self.model(inputs), targets)
        Tally(task).add(loss, outputs, targets)
        loss.backward()
        self.start = {name: value.clone() for name, value in self.model.state_dict().items()}
        data = [_contents(part) for part in parts]
        self.settings: Settings = {
            "batches": [len(part) for part in parts],
            "metric": task.metric,
            "epochs": task.epochs,
            "clip": task.clip,
            "device": device,
            "contents": fingerprint(data, parts, task.model, self.model, task.loss, loss),
        }

    def describe(self, make_optimizer: MakeOptimizer) -> Settings:
        """Return an optimizer's class and full options.

        It takes a step too, so that bad options are refused and kernels compiled before timing.
        """
        self.model.load_state_dict(self.start)
        optimizer = build_optimizer(make_optimizer, self.model, total_steps=self.task.total_steps)
        groups = optimizer.state_dict()["param_groups"]
        optimizer.step()
        return {
            "class": f"{type(optimizer).__module__}.{type(optimizer).__name__}",
            "groups": groups,
        }

    def _check_is_fresh(self) -> None:
        """Refuse a task whose runs would each start from what the last one trained."""
        other = {p.data_ptr() for p in self.task.model().parameters() if _is_trained(p)}
        for name, parameter in self.model.named_parameters():
            if _is_trained(parameter) and parameter.data_ptr() in other:
                raise InputError(
                    f"Each call of the task's model returns the same {name}, so a run would start "
                    "where the last one ended. Return a new model, such as copy.deepcopy(model)."
                )


def _is_trained(parameter: torch.nn.Parameter) -> bool:
    is_built = not torch.nn.parameter.is_lazy(parameter)
    return is_built and parameter.requires_grad and parameter.numel() > 0


def _contents(loader: Loader) -> list[str]:
    """Hash the batches of a loader that may read files. One in memory is hashed as an object."""
    if isinstance(loader, Batches):
        return []
    seed_generators(0, loader=loader)
    return [fingerprint(*_pair(batch)) for batch in loader]


def _pair(batch: object) -> tuple[torch.Tensor, torch.Tensor]:
    match batch:
        case [torch.Tensor() as inputs, torch.Tensor() as targets]:
            return inputs, targets
    raise InputError("Each batch must be a pair of tensors: inputs and targets.")
