"""The compact file."""

import copy
import os
import zlib
from pathlib import Path

import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from wolfling.compress import load_pruned, prune, save_pruned, shrink

FILES = Path(__file__).parent / "files"
METADATA = {"wolfling.pruned": "1", "shapes": '{"weight": [2, 5], "bias": [2]}'}


def mask(*octets):
    return torch.tensor(list(zlib.compress(bytes(octets))), dtype=torch.uint8)


ENTRIES = {
    "weight/mask": mask(0b01000000, 0b01000000),
    "weight/values": torch.tensor([3.0, -4.0]),
    "bias/values": torch.tensor([1.0, 0.0]),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@zoo.every_model
@pytest.mark.parametrize("by", ["weight", "filter"])
def test_a_new_model_gets_the_same_layers_and_state(name, by, path):
    model, example = zoo.build(name)
    small = prune(model, 0.6, by=by, data=[example])
    small = shrink(small, example) if by == "filter" else small
    save_pruned(small, path)
    loaded = load_pruned(zoo.build(name, seed=1)[0], path)
    torch.testing.assert_close(loaded.state_dict(), small.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(zoo.run(loaded, example), zoo.run(small, example))
    assert str(loaded) == str(small)


def test_a_model_that_was_shrunk_loaded_and_shrunk_again_fits_the_first_architecture(path):
    model, example = zoo.build("frozen")
    for _ in range(2):
        save_pruned(shrink(prune(model, 0.5, by="filter", min_size=0), example), path)
        model = load_pruned(zoo.build("frozen")[0], path)
    assert model[0].out_features == 16
    wider = nn.Sequential(nn.Linear(40, 65), nn.ReLU(), nn.Linear(65, 48), nn.ReLU(), model[4])
    with pytest.raises(ValueError, match=r"0.weight is \[16, 40\] in the file and \[65, 40\]"):
        load_pruned(wider, path)


def test_a_model_in_training_can_be_narrowed_by_a_load(path):
    model, example = zoo.build("frozen")
    save_pruned(shrink(prune(model, 0.5, by="filter"), example), path)
    loss = model(example).sum()
    loss.backward()
    load_pruned(model, path)(example).sum().backward()
    assert model[2].weight.grad.shape == (24, 32)


def test_a_file_of_format_1_loads():
    table, head = nn.Embedding(60, 24), nn.Linear(24, 60)
    head.weight = table.weight
    layers = nn.Conv1d(24, 24, 3), nn.BatchNorm1d(24), nn.Linear(48, 24).bfloat16()
    model = load_pruned(nn.Sequential(table, *layers, head), FILES / "format-1.safetensors")
    expected = load_file(FILES / "format-1-dense.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_a_file_of_format_2_loads_into_the_architecture_it_was_shrunk_from():
    layers = nn.Conv1d(4, 16, 3), nn.BatchNorm1d(16), nn.Conv1d(16, 9, 3)
    model = load_pruned(nn.Sequential(*layers), FILES / "format-2.safetensors")
    expected = load_file(FILES / "format-2-dense.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
    assert model[1].num_features == 8


def test_a_file_of_format_2_with_fewer_heads_loads():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 4, "n_positions": 8}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)).eval()
    load_pruned(model, FILES / "format-2-heads.safetensors")
    expected = load_file(FILES / "format-2-heads-outputs.safetensors")
    torch.testing.assert_close(model(expected["tokens"]).logits, expected["logits"])


def test_a_flipped_bit_anywhere_is_refused(path):
    save_pruned(prune(nn.Linear(10, 4), 0.8, min_size=0), path)
    assert "weight/mask" in load_file(path)
    contents, layer = path.read_bytes(), nn.Linear(10, 4)
    for bit in range(0, 8 * len(contents), 7):
        damaged = bytearray(contents)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load_pruned(layer, path)


TYPES = [
    *(torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64),
    *(torch.int64, torch.uint16, torch.uint32, torch.uint64, torch.bool),
]


@pytest.mark.parametrize("dtype", TYPES)
def test_a_sparse_buffer_of_any_type_comes_back_exactly(path, dtype):
    saved, loaded = nn.Module(), nn.Module()
    saved.register_buffer("b", (3 * torch.eye(40)).to(dtype))
    loaded.register_buffer("b", torch.ones(40, 40).to(dtype))
    save_pruned(saved, path)
    assert "b/mask" in load_file(path)
    assert load_pruned(loaded, path).b.tolist() == saved.b.tolist()


def test_a_layer_learns_its_version_from_the_load(path):
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.loaded_version = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    save_pruned(nn.Sequential(Versioned(2, 2)), path)
    assert load_pruned(nn.Sequential(Versioned(2, 2)), path)[0].loaded_version == 2


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_through_a_link_keeps_the_link_and_the_files_mode(path, link, mode):
    path.write_bytes(b"old")
    path.chmod(mode)
    link(other := path.with_name("link"), path)
    save_pruned(layer := nn.Linear(5, 2), other)
    assert other.samefile(path)
    assert path.stat().st_mode & 0o777 == mode
    assert torch.equal(load_pruned(nn.Linear(5, 2), path).weight, layer.weight)
    assert len(list(path.parent.iterdir())) == 2


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(0, 9), max_size=3),
    st.floats(0, 1),
    st.sampled_from(TYPES),
)
def test_any_buffer_comes_back_exactly(tmp_path_factory, shape, density, dtype):
    path = tmp_path_factory.getbasetemp() / "buffer.safetensors"
    saved, loaded = nn.Module(), nn.Module()
    saved.register_buffer("b", (9 * torch.randn(shape) * (torch.rand(shape) < density)).to(dtype))
    loaded.register_buffer("b", torch.ones(shape).to(dtype))
    save_pruned(saved, path)
    assert load_pruned(loaded, path).b.tolist() == saved.b.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_at_95_percent_the_file_is_under_a_tenth(path, dtype):
    model = nn.Sequential(nn.Linear(784, 300), nn.Linear(300, 100), nn.Linear(100, 10)).to(dtype)
    save_pruned(prune(model, 0.95), path)
    assert path.stat().st_size < 0.1 * sum(p.nbytes for p in model.parameters())


def test_a_tied_weight_is_stored_once(path):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    save_pruned(model, path)
    assert list(load_file(path)) == ["0.weight/values"]


def test_a_file_written_from_the_description_of_format_1_loads(path):
    save_file(ENTRIES, path, METADATA)
    layer = load_pruned(nn.Linear(5, 2), path)
    assert layer.weight.tolist() == [[0, 3, 0, 0, 0], [0, 0, 0, 0, -4]]
    assert layer.bias.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("entries", "metadata", "message"),
    [
        ({}, {"wolfling.pruned": "3"}, "it has format 3"),
        ({}, {"wolfling.pruned": "2"}, "damaged"),
        ({}, {"shapes": '{"weight": [2, 5]}'}, r"bias is missing in the file and \[2\] in the"),
        ({}, {"shapes": '{"weight": [2, 999999999999]}'}, r"weight is \[2, 999999999999\]"),
        ({}, {"shapes": "7"}, "damaged"),
        ({"bias/values": torch.ones(3)}, {}, "values of bias are damaged"),
        ({"weight/values": torch.ones(3)}, {}, "mask of weight is damaged"),
        ({"weight/mask": mask(64, 64, *[0] * 9999)}, {}, "mask of weight is damaged"),
        ({"weight/mask": torch.ones(9, dtype=torch.uint8)}, {}, "damaged"),
    ],
)
def test_a_wrong_file_changes_nothing(path, entries, metadata, message):
    save_file(ENTRIES | entries, path, METADATA | metadata)
    layer = nn.Linear(5, 2)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=message):
        load_pruned(layer, path)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("write", [torch.save, save_file, lambda _, path: path.touch()])
def test_other_files_are_refused(path, write):
    write(nn.Linear(5, 2).state_dict(), path)
    with pytest.raises(ValueError, match="not a pruned model"):
        load_pruned(nn.Linear(5, 2), path)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.eye(3).to_sparse(), "not a dense tensor"),
        (torch.eye(3).cdouble(), "torch.complex128"),
    ],
)
def test_a_failed_save_keeps_the_old_file(path, tensor, message):
    path.write_bytes(b"old")
    model = nn.Module()
    model.register_buffer("graph", tensor)
    with pytest.raises(TypeError, match=f"graph is {message}"):
        save_pruned(model, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
