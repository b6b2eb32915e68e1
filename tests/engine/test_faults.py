"""Random sequences of everything a user can do, with the fused path held to the plain one."""

import gc

import psutil
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support import OPTIMIZERS, STATE_DTYPES, feed, needs_kernels, noise, parameters, params_of
from torch import nn

import wolfling as wf

GUARD, MARK = 256, 0x5A
shapes = st.lists(st.sampled_from([1, 2, 3, 17]), max_size=3).map(tuple)
seeds = st.integers(0, 999)


class BothBackEnds(RuleBasedStateMachine):
    def guarded(self, tensor, order=None):
        """A copy in the given order of dimensions, between two runs of marked bytes."""
        memory = torch.full((2 * GUARD + tensor.nbytes,), MARK, dtype=torch.uint8)
        self.memories.append(memory)
        strides = torch.empty_permuted(tensor.shape, order).stride() if order else tensor.stride()
        return (
            memory[GUARD:-GUARD].view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)
        )

    def new_group(self, shape, seed):
        return {"params": [nn.Parameter(self.guarded(0.1 * noise(shape, seed, torch.float64)))]}

    @initialize(
        name=st.sampled_from(["SGD", "NAdam", "GSAdam", "FWAdaBound"]),
        state_dtype=st.sampled_from(STATE_DTYPES),
        constraint=st.sampled_from([None, wf.Box(0.2), wf.L2Ball(scale=0.8, ramp=3)]),
        shape=shapes,
        other=st.sampled_from(["torch", "eager"]),
    )
    def build(self, name, state_dtype, constraint, shape, other):
        self.memories = []
        options = {"state_dtype": state_dtype, "constraint": constraint}
        self.pair = [
            OPTIMIZERS[name]([self.new_group(shape, 0)], backend=backend, **options)
            for backend in ("auto", other)
        ]

    @rule(
        seed=seeds,
        missing=st.sets(st.integers(0, 4)),
        matching=st.booleans(),
        times=st.integers(1, 3),
    )
    def step(self, seed, missing, matching, times):
        for optimizer in self.pair * times:
            for index, param in enumerate(params_of(optimizer)):
                grad = noise(param.shape, seed + index, param.dtype)
                grad = self.guarded(
                    torch.empty_like(param).copy_(grad).detach() if matching else grad
                )
                param.grad = None if index in missing else grad
            optimizer.step()

    @rule(seed=seeds, weights=st.booleans())
    def move_in_memory(self, seed, weights):
        for optimizer in self.pair:
            for param in params_of(optimizer):
                order = noise(param.ndim, seed).argsort().tolist()
                if weights:
                    param.data = self.guarded(param.data, order)
                for name, value in optimizer.state[param].items():
                    if torch.is_tensor(value):
                        optimizer.state[param][name] = self.guarded(value)

    @rule(shape=shapes, seed=seeds)
    def add_group(self, shape, seed):
        for optimizer in self.pair:
            optimizer.add_param_group(self.new_group(shape, seed))

    @rule(lr=st.sampled_from([0, 1e-3, 1e-2]))
    def set_rate(self, lr):
        for optimizer in self.pair:
            optimizer.param_groups[-1]["lr"] = lr

    @rule()
    def swap_checkpoints(self):
        saved = [optimizer.state_dict() for optimizer in self.pair]
        for optimizer, other in zip(self.pair, reversed(saved), strict=True):
            optimizer.load_state_dict(other)

    @invariant()
    def agree_and_keep_within_bounds(self):
        torch.testing.assert_close(*map(params_of, self.pair), rtol=0, atol=1e-6)
        for memory in self.memories:
            assert (torch.cat([memory[:GUARD], memory[-GUARD:]]) == MARK).all()


TestBothBackEnds = BothBackEnds.TestCase
TestBothBackEnds.settings = settings(max_examples=25, stateful_step_count=20)


@needs_kernels
def test_many_steps_leak_nothing():
    def resident():
        gc.collect()
        return psutil.Process().memory_info().rss

    optimizer = wf.FWAdaBound(parameters((9,)))
    feed(optimizer, 100)
    before = resident()
    for _ in range(250_000):
        optimizer.step()
    assert resident() - before < 1_000_000
