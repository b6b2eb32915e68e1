"""`torch.distributed.checkpoint`, which loads by filling in the live optimizer's own checkpoint."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import feed, identical, parameters, snapshot
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import wolfling as wf

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
either_layout = pytest.mark.parametrize("flatten", [False, True])

CODES = Path(__file__).with_name("checkpoints") / "format-2-distributed-int8"
"""`AdamW(lr=0.01, state_dtype=torch.int8, ema=0.8)` after 3 steps of `feed`, saved as codes."""


def build(cls, shapes=(), **options):
    model = nn.ParameterList(parameters(*shapes))
    return model, cls(model.parameters(), **options)


def state_of(model, optimizer, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    weights, state = get_state_dict(model, optimizer, options=options)
    return {"model_state_dict": weights, "optim_state_dict": state}


def trained_and_saved(model, optimizer, folder, flatten=False):
    feed(optimizer, 3)
    dcp.save(state_of(model, optimizer, flatten), checkpoint_id=folder)
    return optimizer


def loaded(model, optimizer, folder, flatten=False):
    dcp.load(saved := state_of(model, optimizer, flatten), checkpoint_id=folder)
    set_state_dict(model, optimizer, **saved)
    return optimizer


@either_layout
@pytest.mark.parametrize(
    "make",
    [
        wf.AdamW,
        partial(wf.AdamW, state_dtype=torch.int8, ema=0.9),
        partial(wf.SGD, momentum=0.9, state_dtype=torch.int8),
        partial(wf.FWAdaBound, state_dtype=torch.int8),
        partial(wf.Adam, constraint=wf.L2Ball(), state_dtype=torch.bfloat16),
        partial(wf.AdamW, sparsity=wf.Sparsity(0.5, 9, min_size=0)),
        partial(wf.Muon, state_dtype=torch.int8),
    ],
)
def test_it_resumes_bit_for_bit(make, flatten, tmp_path):
    original = trained_and_saved(*build(make, [(30, 12), (37,)], lr=0.01), tmp_path, flatten)
    resumed = loaded(*build(make, [(30, 12), (37,)], lr=0.5), tmp_path, flatten)
    identical(snapshot(resumed), snapshot(original))
    identical(feed(resumed, [3, 4]), feed(original, [3, 4]))


@either_layout
@pytest.mark.parametrize(("writer", "reader"), [(torch.optim, wf), (wf, torch.optim)])
def test_torchs_optimizer_and_its_drop_in_read_each_other(writer, reader, flatten, tmp_path):
    original = trained_and_saved(*build(writer.AdamW, lr=0.1), tmp_path, flatten)
    resumed = loaded(*build(reader.AdamW), tmp_path, flatten)
    torch.testing.assert_close(feed(resumed, [3]), feed(original, [3]))


@pytest.mark.parametrize("reader", [wf, torch.optim])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_int8_state_loads_as_its_values_into_full_state(reader, name, options, tmp_path):
    small = build(getattr(wf, name), lr=0.01, state_dtype=torch.int8, **options)
    original = trained_and_saved(*small, tmp_path)
    resumed = loaded(*build(getattr(reader, name), **options), tmp_path)
    torch.testing.assert_close(feed(resumed, [3]), feed(original, [3]), rtol=0, atol=2e-4)


def test_codes_that_an_earlier_release_saved_load_with_their_scales_or_not_at_all():
    make = partial(build, wf.AdamW, state_dtype=torch.int8, ema=0.8)
    resumed, (_, retrained) = loaded(*make(), CODES), make(lr=0.01)
    torch.testing.assert_close(feed(resumed, [3]), feed(retrained, 4), rtol=0, atol=1e-3)
    with pytest.raises(ValueError, match=r"holds int8 codes.*state_dtype=torch.int8"):
        loaded(*build(wf.AdamW), CODES)
