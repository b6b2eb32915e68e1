"""The base of every optimizer: groups, the step, and saving."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import wraps
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer
from torch.optim.optimizer import StateDict

from wolfling.engine.member import RefusedError
from wolfling.engine.plan import Plan
from wolfling.optim import checkpoint
from wolfling.optim.options import SHARED_DEFAULTS, Group, Reader, check_spelling, make_plain
from wolfling.ranges import NON_NEGATIVE, Range
from wolfling.rules.base import Rule


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs a rule, with any factor, constraint and storage.

    Attributes:
        rule: The mathematics.
        ranges: The ranges of the options that `options.RANGES` lacks or has too wide.
    """

    rule: ClassVar[Rule]
    ranges: ClassVar[dict[str, Range]] = {}
    _stepped_early: dict[Tensor, int] | None = None  # Kept by `step_in_backward`.

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Take the `locals()` of a subclass's constructor, whose signature lists its options."""
        options = {k: v for k, v in arguments.items() if k not in ("self", "__class__")}
        params, shared = options.pop("params"), options.pop("shared")
        for name in shared.keys() - SHARED_DEFAULTS.keys():
            known = ", ".join(options | SHARED_DEFAULTS)
            raise TypeError(f"{type(self).__name__} has no option {name!r}: it takes {known}")
        defaults = SHARED_DEFAULTS | shared | options
        make_plain(defaults)
        self._forget()
        super().__init__(params, defaults)

    def backends(self) -> set[str]:
        """Return what the last step ran on: some of `"fused"`, `"triton"` and `"torch"`."""
        return {name for plan in self._plans.values() for name in plan.backends}

    def add_param_group(self, param_group: Group) -> None:
        if self._stepped_early is not None:
            raise RuntimeError("close step_in_backward before adding a group, then call it again")
        if isinstance(param_group, dict) and "lr_multiple" in param_group:
            param_group = dict(param_group)
            multiple = NON_NEGATIVE.check("lr_multiple", param_group.pop("lr_multiple"))
            param_group.setdefault("lr", multiple * self.defaults["lr"])
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        check_spelling(group, list(self.defaults))
        self._complete(group)
        group.update(optimizer=type(self).__name__, format=checkpoint.FORMAT)
        self._reader().read(group)
        self.param_groups.append(group)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. A step that is refused changes nothing.

        Args:
            closure: Computes the loss and its gradients. The loss is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._stepped_early:
            counts, self._stepped_early = self._stepped_early, {}
            if repeated := [param for param, count in counts.items() if count > 1]:
                raise RuntimeError(
                    f"step_in_backward cannot accumulate gradients: {self.name_of(repeated[0])} "
                    "has taken a step for each one since the last call of step()"
                )
        self._advance(
            (index, index, [param for param in group["params"] if param.grad is not None])
            for index, group in enumerate(self.param_groups)
        )
        return loss

    @torch._disable_dynamo
    def _advance(self, work: Iterable[tuple[Hashable, int, list[Tensor]]]) -> None:
        """Step some parameters of some groups. Each lot has a key, under which its plan is kept."""
        recording = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # `no_grad` would add a twentieth to a small step.
        try:
            with torch._C._DisableAutocast():
                for plan, values in [self._prepare(*lot) for lot in work]:
                    plan.run(values)
        except RefusedError as error:
            raise RuntimeError(f"cannot step {self.name_of(error.param)}: {error}") from None
        finally:
            torch._C._set_grad_enabled(recording)

    def _prepare(self, key: Hashable, index: int, params: list[Tensor]) -> tuple[Plan, list[float]]:
        group = self.param_groups[index]
        if index not in self._readers:
            self._readers[index] = self._reader()
        recipe, values = self._readers[index].read(group)
        states = list(map(self.state.__getitem__, params))
        plan = self._plans.get(key)
        if plan is None or not plan.holds(recipe, params, states):
            self._plans.pop(key, None)
            plan = self._plans[key] = Plan(recipe, params, states, values)
        plan.check(values)
        return plan, values

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Go through torch's hooks and profiler only if there are any to go through.

        Unused, they take as long as a small model's whole step.
        """
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            is_observed = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or torch_optimizer._global_optimizer_pre_hooks
                or torch_optimizer._global_optimizer_post_hooks
                or torch.autograd.profiler._is_profiler_enabled
            )
            return (observed if is_observed else func)(self, *args, **kwargs)

        return step

    def state_dict(self) -> StateDict:
        for group in self.param_groups:
            make_plain(group)
        return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of a checkpoint, this optimizer's or its counterpart's in `torch.optim`.

        Raises:
            ValueError: It is of another optimizer, other shapes or a newer format. Nothing has
                changed.
        """
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        if len(saved_groups := state_dict["param_groups"]) != len(self.param_groups):
            raise ValueError(
                f"the checkpoint has {len(saved_groups)} parameter groups, where the optimizer "
                f"has {len(self.param_groups)}"
            )
        groups, state = [], defaultdict[Tensor, Any](dict)
        for live, saved in zip(self.param_groups, saved_groups, strict=True):
            groups.append(group := checkpoint.merge_group(live, saved, self._is_counterpart))
            recipe, _ = self._reader().read(group)
            for param, key in zip(live["params"], saved["params"], strict=True):
                if key in state_dict["state"]:
                    try:
                        state[param] = checkpoint.copy_state(
                            state_dict["state"][key], param, recipe
                        )
                    except ValueError as error:
                        name = self.name_of(param)
                        raise ValueError(f"the checkpoint does not fit {name}: {error}") from None
        self.__setstate__({"state": state, "param_groups": groups})
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = list(state.get("defaults") or self.defaults)
        super().__setstate__(state)
        self.defaults = {name: self.defaults[name] for name in options}  # torch has added its own.
        self._forget()

    def _complete(self, group: Group) -> None:
        """Fill in the options of a new group that depend on its other options."""

    def _is_counterpart(self, saved: Group) -> bool:
        """Tell whether a group that another library saved comes from this same algorithm."""
        return False

    def _reader(self) -> Reader:
        return Reader(self.rule, list(self.defaults), self.ranges)

    def _forget(self) -> None:
        self._readers: dict[int, Reader] = {}
        self._plans: dict[Hashable, Plan] = {}

    def name_of(self, param: Tensor) -> str:
        """Return a parameter's name if it was given one, and otherwise its position."""
        for number, group in enumerate(self.param_groups):
            for index, candidate in enumerate(group["params"]):
                if candidate is param:
                    names = group.get("param_names")
                    return names[index] if names else f"parameter {index} of group {number}"
        raise ValueError("this is not a parameter of this optimizer")
