"""`shrink` and `factorize` on Hugging Face's architectures, with tiny random weights."""

import pickle

import pytest
import torch
import zoo

import wolfling as wf

pytestmark = pytest.mark.filterwarnings("ignore:shrink left")

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
TOKENS = torch.arange(3, 24).view(3, 7)
MASK = (TOKENS > 5).long()


def language_model(kind, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"vocab_size": 30, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    options |= {"intermediate_size": 48, "initializer_range": 0.2}
    config = AutoConfig.for_model(kind, **SIZES, **tokens, **options)
    return AutoModelForCausalLM.from_config(config).eval()


def with_eager_attention(model):
    model.set_attn_implementation("eager")
    return model(TOKENS).logits


@pytest.mark.parametrize(
    ("kind", "options", "heads"),
    [
        ("gemma3_text", {"num_key_value_heads": 1, "head_dim": 8}, 4),
        ("phi3", {"num_key_value_heads": 4}, 4),
        ("phi3", {"num_key_value_heads": 2}, 2),
        ("phi3", {"num_key_value_heads": 1}, 4),
    ],
)
def test_heads_go_and_padded_batches_and_the_cache_still_work(kind, options, heads, tmp_path):
    model, example = language_model(kind, **options), TOKENS[:1]
    found = wf.channels(model, example)
    assert [group.width for group in found] == [heads, 48]
    pruned = wf.prune(model, 0.5, by=found, min_size=0)
    small = wf.shrink(pruned, example)
    assert small.model.layers[0].self_attn.o_proj.in_features == 16
    wf.save_pruned(small, tmp_path / "small")
    loaded = wf.load_pruned(language_model(kind, **options), tmp_path / "small")
    uses = [
        lambda model: model(TOKENS, attention_mask=MASK).logits[:, -1],
        lambda model: model.generate(TOKENS, attention_mask=MASK, max_new_tokens=3),
        with_eager_attention,
    ]
    for each in (pickle.loads(pickle.dumps(small)), loaded):
        zoo.assert_alike(each, pruned, uses)


def test_the_heads_of_dinov2_go_although_its_mask_token_is_not_reached():
    from transformers import Dinov2Config, Dinov2Model

    model = Dinov2Model(Dinov2Config(**SIZES, image_size=8, patch_size=4)).eval()
    images, masked = torch.randn(2, 3, 8, 8), torch.eye(2, 4, dtype=torch.bool)
    found = wf.channels(model, images)
    assert [group.width for group in found] == [4, 128]
    small = wf.shrink(pruned := wf.prune(model, 0.5, by=found), images)
    assert [group.width for group in wf.channels(small, images)] == [2, 64]
    zoo.assert_alike(small, pruned, [lambda model: model(images, bool_masked_pos=masked)[0]])


def test_experts_that_stay_whole_are_in_the_table():
    model = language_model("mixtral", num_key_value_heads=2, num_local_experts=4)
    found = wf.channels(model, TOKENS)
    listed = {*found.shapes, *(whole.name for whole in found.whole)}
    for name, weight in model.named_parameters():
        assert weight.ndim < 2 or name in listed or name.removesuffix(".weight") in listed


def test_save_pretrained_is_refused_if_the_config_no_longer_fits(tmp_path):
    model, example = zoo.build("gpt2")
    small = wf.shrink(wf.prune(model, 0.5, by="filter", data=[example]), example)
    wf.save_pruned(small, file := tmp_path / "small")
    loaded = wf.load_pruned(zoo.build("gpt2")[0], file)
    for changed in (small, small.transformer, loaded, wf.factorize(model, rank=4)):
        with pytest.raises(RuntimeError, match=r"could not load this model.* Save it with"):
            changed.save_pretrained(tmp_path / "folder")
    assert not (tmp_path / "folder").exists()
    wf.shrink(model, example).save_pretrained(tmp_path / "folder")  # It has no dead channels.
    reloaded = type(model).from_pretrained(tmp_path / "folder")
    torch.testing.assert_close(zoo.run(reloaded, example), zoo.run(model, example))
