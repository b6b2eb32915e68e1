"""The table of layers, and which parameters count as matrices."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from wolfling.model.computed import Computation, computed_from
from wolfling.model.layers import Kind, kind_of, stock_class
from wolfling.model.matrices import matrices


class Own(nn.Module):
    def __init__(self, **tensors):
        super().__init__()
        for name, tensor in tensors.items():
            setattr(self, name, nn.Parameter(tensor))


def names_of(model):
    found = matrices(model)
    return [name for name, param in model.named_parameters() if param in found]


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.LayerNorm([32, 8, 8]), []),
        (nn.RMSNorm([8, 8]), []),
        (nn.ConvTranspose2d(4, 6, 3), ["weight"]),
        (nn.LSTM(4, 6, proj_size=2), ["weight_ih_l0", "weight_hh_l0", "weight_hr_l0"]),
        (nn.GRUCell(4, 6), ["weight_ih", "weight_hh"]),
        (nn.MultiheadAttention(8, 2, add_bias_kv=True), ["in_proj_weight", "out_proj.weight"]),
    ],
)
def test_torchs_layers_are_known_by_class(layer, expected):
    for param in layer.parameters():  # Values must not matter.
        nn.init.normal_(param)
    assert names_of(layer) == expected


def test_other_layers_tensors_are_judged_by_name_shape_and_values():
    model = Own(
        A_log=torch.arange(1.0, 17).log().repeat(64, 1),
        pos_embed=torch.randn(1, 50, 32),
        relative_position_bias_table=torch.randn(169, 12),
        weight=1 + 0.2 * torch.randn(32, 8, 8),
        b=torch.zeros(40, 40),
        per_channel=torch.randn(64, 1, 1),
        w1=torch.rand(40, 40),
        mixer=torch.randn(40, 40),
        gate_up_proj=torch.randn(4, 16, 32),
        embedding=torch.randn(100, 16),
    )
    assert names_of(model) == ["w1", "mixer", "gate_up_proj", "embedding"]
    assert matrices(model)[model.embedding].kind is Kind.EMBEDDING


def test_the_output_axis_is_where_the_layer_puts_its_outputs():
    from transformers.pytorch_utils import Conv1D

    cases = [
        (nn.Linear(3, 5), torch.ones(2, 3)),
        (Conv1D(5, 3), torch.ones(2, 3)),
        (nn.Conv1d(3, 5, 2), torch.ones(2, 3, 4)),
        (nn.ConvTranspose1d(3, 5, 2), torch.ones(2, 3, 4)),
        (nn.Embedding(3, 5), torch.tensor([0, 1])),
    ]
    for layer, x in cases:
        (matrix,) = matrices(layer).values()
        assert matrix.tensor.shape[matrix.output_axis] == layer(x).shape[1]


def test_a_tied_head_counts_as_the_embedding():
    model = nn.Sequential(nn.Linear(4, 9), nn.Embedding(9, 4))
    model[0].weight = model[1].weight
    assert [matrix.kind for matrix in matrices(model).values()] == [Kind.EMBEDDING]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("wrap", "name", "computation"),
    [
        (nn.utils.weight_norm, "weight_v", Computation.WEIGHT_NORM),
        (nn.utils.spectral_norm, "weight_orig", Computation.SPECTRAL_NORM),
        (lambda layer: prune.identity(layer, "weight"), "weight_orig", Computation.MASK),
        (
            parametrizations.weight_norm,
            "parametrizations.weight.original1",
            Computation.PARAMETRIZATION,
        ),
    ],
)
def test_a_computed_weight_is_found_where_it_is_stored(wrap, name, computation):
    layer = wrap(nn.Conv1d(3, 4, 2))
    assert names_of(layer) == [name]
    assert computed_from(layer)[layer.get_parameter(name)] is computation
    assert layer.bias not in computed_from(layer)


def test_only_a_layer_without_code_of_its_own_is_stock():
    class Initialised(nn.Linear):
        def reset_parameters(self):
            pass

    class Padded(nn.Conv2d):
        def _conv_forward(self, *args):
            return args

    patched = nn.Linear(2, 2)
    patched.forward = torch.relu
    assert stock_class(Initialised(2, 2)) is nn.Linear
    assert stock_class(nn.MaxPool2d(2)) is nn.MaxPool2d
    assert stock_class(nn.MultiheadAttention(4, 2).out_proj) is nn.Linear
    assert [stock_class(x) for x in (Padded(1, 1, 1), patched, Own())] == [None] * 3
    assert kind_of(Padded(1, 1, 1)) is Kind.CONVOLUTION
