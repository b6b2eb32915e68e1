"""Small, real architectures, for every test that takes a whole model.

`build(name)` returns a new model in evaluation mode and an example input. The example is a tensor
or a dict of keyword arguments, and `run(model, example)` gives the outputs as a list of tensors.
"""

import pytest
import torch
from torch import nn


def conv_norm(fan_in, fan_out, size, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(fan_in, fan_out, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(fan_out), activation())


def pooled_head(fan_in, classes=10):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(fan_in, classes))


class Residual(nn.Module):
    def __init__(self, branch, shortcut=None):
        super().__init__()
        self.branch, self.shortcut = branch, shortcut or nn.Identity()

    def forward(self, x):
        out = self.branch(x)
        out += self.shortcut(x)
        return out


class SqueezeExcite(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.squeeze, self.excite = nn.Linear(width, width // 4), nn.Linear(width // 4, width)

    def forward(self, x):
        gate = self.excite(self.squeeze(x.mean((2, 3))).relu()).sigmoid()
        return x * gate[:, :, None, None]


def mobilenet():
    """Inverted residuals with BatchNorm and a gate, in channels_last."""

    def block(fan_in, fan_out, stride, *gate):
        wide = 4 * fan_in
        return nn.Sequential(
            conv_norm(fan_in, wide, 1, activation=nn.ReLU6),
            conv_norm(wide, wide, 3, stride, groups=wide, activation=nn.ReLU6),
            *gate,
            conv_norm(wide, fan_out, 1, activation=nn.Identity),
        )

    model = nn.Sequential(
        conv_norm(3, 16, 3, 2, activation=nn.ReLU6),
        block(16, 32, 2),
        Residual(block(32, 32, 1, SqueezeExcite(128))),
        conv_norm(32, 128, 1, activation=nn.Hardswish),
        pooled_head(128),
    )
    layout = torch.channels_last
    return model.to(memory_format=layout), torch.randn(4, 3, 16, 16).to(memory_format=layout)


def resnet():
    def block(fan_in, fan_out, stride):
        last = conv_norm(fan_out, fan_out, 3, activation=nn.Identity)
        shortcut = conv_norm(fan_in, fan_out, 1, 2, activation=nn.Identity) if stride > 1 else None
        branch = nn.Sequential(conv_norm(fan_in, fan_out, 3, stride), last)
        return nn.Sequential(Residual(branch, shortcut), nn.ReLU(inplace=True))

    layers = conv_norm(3, 16, 3), nn.MaxPool2d(2), block(16, 16, 1), block(16, 32, 2)
    return nn.Sequential(*layers, pooled_head(32)), torch.randn(4, 3, 12, 12)


class Concatenations(nn.Module):
    """Two DenseNet layers, then a head that flattens the image."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 12, 3, padding=1))
            for width in (16, 28)
        )
        self.head = nn.Linear(40 * 3 * 3, 10)

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return self.head(nn.functional.avg_pool2d(x, 2).view(len(x), -1))


def concatenations():
    return Concatenations(), torch.randn(4, 3, 6, 6)


def transformer_encoder():
    layer = nn.TransformerEncoderLayer(40, 4, 64, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    for weight in encoder.parameters():  # The layers begin as copies of one.
        if weight.ndim > 1:
            nn.init.xavier_uniform_(weight)
    return nn.Sequential(encoder, nn.Linear(40, 30)), torch.randn(4, 5, 40)


def _tokens():
    mask = torch.ones(4, 7, dtype=torch.long)
    mask[0, 5:] = 0
    return {"input_ids": torch.randint(3, 90, (4, 7)), "attention_mask": mask}


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=90,
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=96,
        max_position_embeddings=32,
        initializer_range=0.1,
        num_labels=3,
    )
    return BertForSequenceClassification(config), _tokens()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 90, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 32}
    tokens = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    config = GPT2Config(**sizes, **tokens, initializer_range=0.1, use_cache=False)
    return GPT2LMHeadModel(config), _tokens()


class Recurrent(nn.Module):
    """A default embedding, whose entries are far larger than the other layers', and an LSTM."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(200, 32)
        self.lstm = nn.LSTM(32, 48, batch_first=True)
        self.hidden, self.head = nn.Linear(48, 48), nn.Linear(48, 30)

    def forward(self, tokens):
        return self.head(self.hidden(self.lstm(self.table(tokens))[0][:, -1]).relu())


def lstm():
    return Recurrent(), torch.randint(200, (4, 5))


def tied():
    """An output layer that shares the embedding's weight, and a layer that is called twice."""
    table, twice, head = nn.Embedding(90, 32), nn.Linear(48, 48), nn.Linear(32, 90)
    head.weight = table.weight
    layers = nn.Linear(32, 48), nn.GELU(), twice, nn.Tanh(), twice, nn.ReLU(), nn.Linear(48, 32)
    return nn.Sequential(table, *layers, head), torch.randint(90, (4, 5))


class TwoHeads(nn.Module):
    """The heads are defined before the body, and the outputs come in a dict."""

    def __init__(self):
        super().__init__()
        self.classes, self.boxes = nn.Linear(64, 20), nn.Linear(64, 24)
        self.body = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid())

    def forward(self, x):
        features = self.body(x)
        return {"classes": self.classes(features).log_softmax(-1), "boxes": self.boxes(features)}


def two_heads():
    return TwoHeads(), torch.randn(4, 40)


def frozen():
    layers = nn.Linear(40, 64).requires_grad_(False), nn.ReLU(), nn.Linear(64, 48), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(48, 30)), torch.randn(4, 40)


class LoRA(nn.Module):
    """A frozen layer plus a low-rank update, whose second factor is still tiny."""

    def __init__(self, fan_in, fan_out, rank=16):
        super().__init__()
        self.base = nn.Linear(fan_in, fan_out).requires_grad_(False)
        self.lora_A = nn.Linear(fan_in, rank, bias=False)
        self.lora_B = nn.Linear(rank, fan_out, bias=False)
        nn.init.normal_(self.lora_B.weight, std=3e-3)

    def forward(self, x):
        return self.base(x) + 2 * self.lora_B(self.lora_A(x))


def lora():
    layers = LoRA(72, 80), nn.ReLU(), LoRA(80, 80), nn.ReLU(), nn.Linear(80, 20)
    return nn.Sequential(*layers), torch.randn(4, 72)


ZOO = {
    make.__name__: make
    for make in (
        *(mobilenet, resnet, concatenations, transformer_encoder, bert, gpt2),
        *(lstm, tied, two_heads, frozen, lora),
    )
}

every_model = pytest.mark.parametrize("name", ZOO)


def build(name, seed=0):
    """Return a model and its example. Norms and biases are random, as if it had been trained."""
    torch.manual_seed(seed)
    model, example = ZOO[name]()
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            is_scale = key.endswith(("weight", "running_var"))
            tensor.uniform_(*((0.7, 1.3) if is_scale else (-0.2, 0.2)))
    return model.eval(), example


def run(model, example):
    """Return the model's outputs as a list of tensors."""
    outputs = model(**example) if isinstance(example, dict) else model(example)
    return list(outputs.values()) if isinstance(outputs, dict) else [outputs]
