"""The base of every optimizer: groups, the step, and saving."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import wraps
from operator import itemgetter
from typing import Any, ClassVar, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT, StateDict

from wolfling._compat import optimizers as private
from wolfling._compat.tensors import set_grad_enabled, without_autocast
from wolfling.engine.entry import RefusedError
from wolfling.engine.phases import Stepper
from wolfling.optim import averaging, checkpoint, lookup, options, wrappers
from wolfling.optim.groups import CLASSES, Groups
from wolfling.optim.model_groups import ModelGroup
from wolfling.optim.options import COMMON, SHARED_DEFAULTS, Group
from wolfling.ranges import NON_NEGATIVE
from wolfling.rules.base import Rule
from wolfling.rules.options import Option
from wolfling.sparsity.coordinators import Coordinators

_PARAMS = itemgetter("params")


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs a rule, with any factor, method and state dtype.

    Every optimizer takes a model in place of its parameters. Give it the model wherever layers
    matter, as they do to `sparsity=` and to Muon. Errors then name the parameters too.

    A subclass names its `rule`, and passes every option of that rule to this constructor.

    Attributes:
        rule: The mathematics, with its options and state.
        torch_options: The options that it has only because its counterpart in torch does.
        grad_norm: With `max_grad_norm`, the gradients' norm in the last step, before clipping.

    Examples:
        >>> optimizer = wf.Adam(nn.Linear(2, 1).parameters())
        >>> isinstance(optimizer, wf.Optimizer), isinstance(optimizer, torch.optim.Optimizer)
        (True, True)
    """

    rule: ClassVar[Rule]
    torch_options: ClassVar[Mapping[str, Option]] = {}
    # These have no default here, which Lightning's wrapper would read instead of the instance's.
    grad_norm: float | None
    _early_step: Callable[[], None] | None  # What is left of `step` in `step_in_backward`.
    _is_building = False

    def __init_subclass__(cls) -> None:
        taken = CLASSES.get(cls.__name__)
        if not (taken and taken.__module__.startswith(f"{__package__}.")):
            CLASSES[cls.__name__] = cls

    def __init__(self, params: ParamsT | nn.Module, **given: Any) -> None:
        known = {**COMMON, **self.rule.options, **self.torch_options, **SHARED_DEFAULTS}
        for name in given.keys() - known.keys():
            takes = ", ".join(known)
            raise TypeError(f"{type(self).__name__} has no option {name!r}: it takes {takes}")
        defaults = SHARED_DEFAULTS | {"weight_decay": 0, "maximize": False} | given
        for name in known.keys() - defaults.keys():
            raise TypeError(f"{type(self).__name__} must pass its rule's option {name!r}")
        options.serialise(defaults)
        self._groups = Groups(type(self))
        self._groups.checks += wrappers.checks_for_builder()
        self._swap, self._early_step = averaging.Swap(), None
        if (model := lookup.given_model(params)) is not None:
            self._groups.model = weakref.ref(model)
        if isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList):
            params = self._groups_of(params)
        self._start_afresh()
        self._is_building = True  # What spans groups is checked once they are all there.
        super().__init__(params, defaults)
        self._is_building = False
        self._groups.read(self.param_groups, self.defaults)

    def backends(self) -> set[str]:
        """Return what the last step ran on: some of `"fused"`, `"triton"` and `"torch"`."""
        plans = (one.plan for one in (self._stepper, *self._early_steppers.values()))
        return {bucket.name for plan in plans for bucket in plan.buckets.values()}

    def add_param_group(self, param_group: Group) -> None:
        if self._early_step:
            raise RuntimeError("close step_in_backward before adding a group, then call it again")
        if isinstance(param_group, ModelGroup):
            param_group = dict(param_group)
        if isinstance(param_group, dict) and param_group.keys() & {"lr_multiple", "rule"}:
            param_group = dict(param_group)
            multiple = NON_NEGATIVE.check("lr_multiple", param_group.pop("lr_multiple", 1))
            param_group.setdefault("lr", multiple * self.defaults["lr"])
            self._groups.adopt_rule(param_group, self.defaults)
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            owner = self._groups.owner(group)
            options.check_spelling(group, [*self.defaults, *owner.rule.options])
            owner._complete(group)
            checkpoint.tag(group, self._names()[-1])
            if not self._is_building:
                self._groups.read(self.param_groups, self.defaults)
        except BaseException:
            del self.param_groups[-1]
            raise
        self._groups.shapes.append(list(map(wrappers.shape_of, group["params"])))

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
        (self._early_step or self._advance)()
        return loss

    @private.outside_compile
    def _advance(self, early: tuple[int, Tensor] | None = None) -> None:
        """Step every group, or else one parameter of the group with some index."""
        if self._swap.is_active:
            raise RuntimeError("the model holds the averaged weights: leave averaged() to step")
        recording = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            with without_autocast():
                if early:
                    self._step_one(*early)
                else:
                    self._step_all()
        except RefusedError as error:
            raise RuntimeError(f"cannot step {self.name_of(error.param)}: {error}") from None
        finally:
            set_grad_enabled(recording)

    def _step_all(self) -> None:
        groups, stepper = self.param_groups, self._stepper
        settings, lists = self._groups.read(groups, self.defaults), list(map(_PARAMS, groups))
        if not stepper.plan.is_for(settings, lists):
            self._groups.check_tensors(groups)
            stepper.plan.regroup(settings, lists)
        self._early_steppers.clear()  # They would take this step for a reload.
        if self._groups.has_sparsity:
            stepper.step(self.state, self._coordinators.for_step(groups, settings))
        else:
            stepper.step(self.state)
        self.grad_norm = stepper.grad_norm

    def _step_one(self, index: int, param: Tensor) -> None:
        settings = [self._groups.read_one(index, param, self.param_groups, self.defaults)]
        stepper = self._early_steppers[param]
        if not stepper.plan.is_for(settings, [[param]]):
            stepper.plan.regroup(settings, [[param]])
        self._stepper.watch.forget()
        stepper.step(self.state)

    def zero_grad(self, set_to_none: bool = True) -> None:
        # While `p.grad = None` frees the memory, another thread can still read it from `p.grad`.
        held = [param.grad for group in self.param_groups for param in group["params"]]
        super().zero_grad(set_to_none)
        del held

    def averaged(
        self, model: nn.Module, data: Iterable[Any] | None = None
    ) -> AbstractContextManager[nn.Module]:
        """Put the moving average of the weights in the model, until the `with` block ends.

        The optimizer must have been built with `ema=`. Afterwards the weights are exactly what
        they were. Under `Sparsity` the average has the weights' zeros.

        Args:
            model: The model that is being trained.
            data: Some batches of training data, as for [`prune`][wolfling.prune]. A model with
                BatchNorm needs them, as the averaged weights have statistics of their own.

        Examples:
            >>> model = nn.Linear(4, 1)
            >>> optimizer = wf.AdamW(model.parameters(), ema=0.99)
            >>> model(torch.ones(4)).backward()
            >>> optimizer.step()
            >>> with optimizer.averaged(model):
            ...     prediction = model(torch.ones(4))
        """
        self._groups.read(self.param_groups, self.defaults)
        return self._swap.averaged(self, model, data)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Go through torch's hooks and profiler only if there are any to go through.

        Unused, they take as long as a small model's whole step.
        """
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return (observed if private.is_observed(self) else func)(self, *args, **kwargs)

        return step

    def state_dict(self) -> StateDict:
        self._groups.serialise(self.param_groups, self.defaults)
        for group in self.param_groups:
            checkpoint.tag(group, self._names()[-1])
        return checkpoint.write(super().state_dict(), self.param_groups, self._schema())

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of a checkpoint, this optimizer's or its counterpart's in `torch.optim`.

        Raises:
            ValueError: It is malformed, or of another optimizer, other shapes or a newer format.
                Nothing has changed.
        """
        state_dict = state_dict.copy()
        for pre_hook in private.load_hooks(self, "pre"):
            state_dict = pre_hook(self, state_dict) or state_dict
        self._groups.serialise(self.param_groups, self.defaults)
        self.__setstate__(checkpoint.read(state_dict, self.param_groups, self._schema()))
        self._groups.read(self.param_groups, self.defaults)
        for post_hook in private.load_hooks(self, "post"):
            post_hook(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = SHARED_DEFAULTS | (state.get("defaults") or self.defaults)
        super().__setstate__(state)
        self.defaults = defaults  # torch has added its own.
        for group in self.param_groups:
            group.update(SHARED_DEFAULTS | group)
        if "_groups" not in vars(self):
            self._swap, self._early_step = averaging.Swap(), None
            self._groups = Groups(type(self))
            self._groups.shapes = [
                list(map(wrappers.shape_of, group["params"])) for group in self.param_groups
            ]
        self._groups.forget()
        self._start_afresh()

    def name_of(self, param: Tensor) -> str:
        """Return a parameter's name if that is known, and otherwise its position."""
        if (name := self._groups.names(self.param_groups).get(param)) is None:
            raise ValueError("this is not a parameter of this optimizer")
        return name

    def _groups_of(self, model: nn.Module) -> ParamsT:
        """Return what to step, if the constructor is given a whole model."""
        return model.parameters()

    @classmethod
    def _complete(cls, group: Group) -> None:
        """Fill in the options of a new group that depend on its other options."""

    def _is_counterpart(self, saved: Group) -> bool:
        """Tell whether a group that another library saved comes from this same algorithm."""
        return False

    @classmethod
    def _names(cls) -> list[str]:
        """The class's name and its parents', down to the one that defines the algorithm."""
        names = []
        for parent in cls.__mro__:
            names.append(parent.__name__)
            if "rule" in vars(parent) or parent.__module__.startswith(f"{__package__}."):
                break
        return names

    def _schema(self) -> checkpoint.Schema:
        return checkpoint.Schema(
            names=self._names(),
            is_drop_in=bool(self.torch_options),
            is_counterpart=self._is_counterpart,
            spec_of=self._groups.spec_of,
            name_of=self.name_of,
        )

    def _start_afresh(self) -> None:
        self._stepper, self._early_steppers = Stepper(), defaultdict[Tensor, Stepper](Stepper)
        self._coordinators = Coordinators()
        self.grad_norm = None
