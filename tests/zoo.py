"""Small, real architectures, for every test that takes a whole model.

`build(name)` returns a new model in evaluation mode and an example input. The example is a tensor
or a dict of keyword arguments, and `run(model, example)` gives the outputs as a list of tensors.

`ZOO` holds the common kinds of model. Those in `UNUSUAL` do more than their example shows, and
`other_uses(name)` shows the rest. `random_model(seed)` joins parts of both.
"""

import copy
import random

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


class SecondMethod(nn.Module):
    """Users also call `embed`, which stops before the norm."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 48))
        self.norm, self.head = nn.BatchNorm1d(48), nn.Linear(48, 30)

    def embed(self, x):
        return self.body(x)

    def forward(self, x):
        return self.head(self.norm(self.embed(x)))


def second_method():
    return SecondMethod(), torch.randn(4, 40)


class EarlyExit(nn.Module):
    """An argument makes the first layer feed the head."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(40, 48), nn.Linear(48, 48), nn.Linear(48, 30)

    def forward(self, x, early=False):
        hidden = self.first(x).relu()
        return self.head(hidden if early else self.second(hidden).relu())


def early_exit():
    return EarlyExit(), torch.randn(4, 40)


class Streaming(nn.Module):
    """A causal convolution over (batch, time, channels), which keeps its past in a buffer."""

    def __init__(self, fan_in, fan_out):
        super().__init__()
        self.convolution = nn.Conv1d(fan_in, fan_out, 3)
        self.register_buffer("past", torch.zeros(1, fan_in, 2))

    def forward(self, x):
        joined = torch.cat([self.past.expand(len(x), -1, -1), x.mT], 2)
        self.past.copy_(joined[:1, :, -2:].detach())
        return self.convolution(joined).mT


def streaming():
    layers = Streaming(12, 32), nn.ReLU(), Streaming(32, 48), nn.ReLU(), nn.Linear(48, 30)
    return nn.Sequential(*layers), torch.randn(4, 5, 12)


def wide_norm():
    """A norm whose gain and bias have three dimensions and 2,048 entries."""
    norm = nn.LayerNorm([32, 8, 8])
    nn.init.uniform_(norm.weight, 0.7, 1.3)
    nn.init.uniform_(norm.bias, -0.2, 0.2)
    layers = nn.Conv2d(4, 32, 3, padding=1), norm, nn.ReLU(), nn.Conv2d(32, 16, 3), nn.ReLU()
    return nn.Sequential(*layers, pooled_head(16)), torch.randn(4, 4, 8, 8)


class Attention(nn.Module):
    """Causal attention behind one fused projection. Several query heads may share a key head."""

    def __init__(self, width, heads=4, key_heads=4, head_dim=8):
        super().__init__()
        self.num_heads, self.num_key_value_heads, self.head_dim = heads, key_heads, head_dim
        self.num_key_value_groups = heads // key_heads
        self.qkv = nn.Linear(width, (heads + 2 * key_heads) * head_dim)
        self.out_proj = nn.Linear(heads * head_dim, width)

    def forward(self, x):
        counts = self.num_heads, self.num_key_value_heads, self.num_key_value_heads
        parts = self.qkv(x).split([count * self.head_dim for count in counts], -1)
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in parts)
        k, v = (part.repeat_interleave(self.num_key_value_groups, 1) for part in (k, v))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


def one_key_head():
    layers = nn.LayerNorm(40), Attention(40, key_heads=1)
    return nn.Sequential(Residual(nn.Sequential(*layers)), nn.Linear(40, 30)), torch.randn(4, 5, 40)


class Experts(nn.Module):
    """Each token goes to one expert. They are layers of their own, or two stacks of matrices."""

    def __init__(self, width, hidden=32, count=3, stacked=False):
        super().__init__()
        self.router, self.stacked = nn.Linear(width, count), stacked
        if stacked:
            self.up_proj = nn.Parameter(torch.randn(count, hidden, width) / width**0.5)
            self.down_proj = nn.Parameter(torch.randn(count, width, hidden) / hidden**0.5)
        else:
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
                for _ in range(count)
            )

    def expert(self, index, x):
        if self.stacked:
            return (x @ self.up_proj[index].T).relu() @ self.down_proj[index].T
        return self.experts[index](x)

    def forward(self, x):
        rows = x.flatten(0, -2)
        gates, choices = self.router(rows).softmax(-1).max(-1)
        outputs = torch.zeros_like(rows)
        for index in choices.unique().tolist():
            [chosen] = torch.where(choices == index)
            outputs.index_add_(0, chosen, gates[chosen, None] * self.expert(index, rows[chosen]))
        return outputs.view_as(x)


def experts():
    layers = Residual(Experts(40)), Residual(Experts(40, stacked=True)), nn.Linear(40, 30)
    return nn.Sequential(*layers), torch.randn(4, 9, 40)


def one_token():
    """With this example, the LSTM's recurrent weights meet only the zero state."""
    return Recurrent(), torch.tensor([[0]])


ZOO = {
    make.__name__: make
    for make in (
        *(mobilenet, resnet, concatenations, transformer_encoder, bert, gpt2),
        *(lstm, tied, two_heads, frozen, lora),
    )
}
UNUSUAL = {
    make.__name__: make
    for make in (second_method, early_exit, streaming, wide_norm, one_key_head, experts, one_token)
}

every_model = pytest.mark.parametrize("name", ZOO)
every_unusual_model = pytest.mark.parametrize("name", UNUSUAL)


def build(name, seed=0):
    """Return a model and its example. Norms and biases are random, as if it had been trained."""
    torch.manual_seed(seed)
    model, example = (ZOO | UNUSUAL)[name]()
    return _as_if_trained(model), example


def _as_if_trained(model):
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            is_scale = key.endswith(("weight", "running_var"))
            tensor.uniform_(*((0.7, 1.3) if is_scale else (-0.2, 0.2)))
    return model.eval()


def run(model, example):
    """Return the model's outputs as a list of tensors."""
    outputs = model(**example) if isinstance(example, dict) else model(example)
    return list(outputs.values()) if isinstance(outputs, dict) else [outputs]


def other_uses(name):
    """Return functions that use an unusual model otherwise than its example does."""
    x = build(name, seed=1)[1][:3]
    more = {
        "second_method": lambda model: model.embed(x),
        "early_exit": lambda model: model(x, early=True),
        "streaming": lambda model: [model(piece) for piece in x.split(2, 1)],
        "one_token": lambda model: model(torch.arange(30).view(3, 10)),
    }
    return [lambda model: model(x), more.get(name, lambda model: model(x[:1]))]


@torch.no_grad()
def assert_alike(changed, original, uses):
    """Compare two models in each use. Each starts from the state that it has now."""
    for use in uses:
        found, expected = (use(copy.deepcopy(model)) for model in (changed, original))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


class Applied(nn.Module):
    """Some code around some layers."""

    def __init__(self, code, *layers):
        super().__init__()
        self.code, self.layers = code, nn.ModuleList(layers)

    def forward(self, x):
        return self.code(x, *self.layers)


def _recurrence(x, from_input, from_state):
    state, states = x.new_zeros(len(x), from_state.in_features), []
    for step in x.unbind(1):
        states.append(state := torch.tanh(from_input(step) + from_state(state)))
    return torch.stack(states, 1)


def _over_time(*layers):
    return Applied(lambda x, body: body(x.mT).mT, nn.Sequential(*layers))


def _fresh_lora(width):
    layer = LoRA(width, width, rank=4)
    nn.init.zeros_(layer.lora_B.weight)
    return layer


def _parts(n):
    """Return functions that each build a layer from (batch, time, n) to the same shape."""

    def dense(fan_in=n, fan_out=n):
        return nn.Linear(fan_in, fan_out)

    return [
        lambda: nn.Sequential(dense(), nn.Tanh()),
        lambda: Residual(nn.Sequential(nn.LayerNorm(n), dense(n, 24), nn.GELU(), dense(24))),
        lambda: Applied(lambda x, a, b: b(nn.functional.glu(a(x))), dense(n, 24), dense(12)),
        lambda: Applied(lambda x, a, b: b(torch.cat([x, a(x).relu()], -1)), dense(), dense(2 * n)),
        lambda: Applied(lambda x, a: a(x) if isinstance(a, nn.Linear) else x, dense()),
        lambda: Applied(lambda x, a: a(x) @ a.weight, dense()),
        lambda: Applied(lambda x, rnn: rnn(x)[0], nn.LSTM(n, n, batch_first=True)),
        lambda: Applied(lambda x, rnn: rnn(x)[0], nn.GRU(n, n, 2, batch_first=True)),
        lambda: Applied(_recurrence, dense(), dense()),
        lambda: Residual(Attention(n, head_dim=4)),
        lambda: Residual(Attention(n, key_heads=2, head_dim=4)),
        lambda: Residual(Attention(n, key_heads=1, head_dim=4)),
        lambda: nn.TransformerEncoderLayer(n, 2, 24, batch_first=True),
        lambda: Streaming(n, n),
        lambda: _over_time(nn.Conv1d(n, n, 3, padding=1), nn.BatchNorm1d(n), nn.ReLU()),
        lambda: _over_time(nn.Conv1d(n, n, 3, padding=1), nn.GroupNorm(4, n), nn.SiLU()),
        lambda: _over_time(nn.Conv1d(n, n, 3, padding=1, groups=n), nn.PReLU(n)),
        lambda: nn.Sequential(nn.Unflatten(2, (2, -1)), nn.LayerNorm([2, n // 2]), nn.Flatten(2)),
        lambda: Residual(Experts(n, 12)),
        lambda: Residual(Experts(n, 12, stacked=True)),
        lambda: _fresh_lora(n),
    ]


class RandomModel(nn.Module):
    """Tokens go through some parts to two heads. An argument skips the last part."""

    def __init__(self, parts, width):
        super().__init__()
        self.table, self.parts = nn.Embedding(30, width), nn.Sequential(*parts)
        self.tags, self.label = nn.Linear(width, 5), nn.Linear(width, 3)

    def classify(self, tokens):
        return self.label(self.parts(self.table(tokens)).mean(1))

    def forward(self, tokens, early=False):
        hidden = self.parts[: -1 if early else None](self.table(tokens))
        return {"tags": self.tags(hidden), "label": self.label(hidden.mean(1))}


def random_model(seed):
    """Return a small model of random parts, an example that shows little, and other uses of it."""
    torch.manual_seed(seed)
    choose, width = random.Random(seed), 16
    builders = _parts(width)
    chosen = [builders[seed % len(builders)], *choose.choices(builders, k=2)]
    model = RandomModel([make() for make in choose.sample(chosen, 3)], width)
    example = torch.randint(30, choose.choice([(1, 1), (1, 4), (2, 1), (2, 3)]))
    tokens = torch.randint(30, (3, 7))
    uses = [
        lambda model: [model(tokens), model(tokens[:1, :2])],
        lambda model: model(tokens, early=True),
        lambda model: model.classify(tokens),
    ]
    return _as_if_trained(model), example, uses
