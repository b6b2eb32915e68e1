"""`nn.MultiheadAttention` with its projections as layers, so that each can be made sparse."""

import math
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from wolfling.model.layers import stock_class
from wolfling.model.lazy import HasLazyWeight, LazyWeight

PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class SplitAttention(nn.Module, HasLazyWeight):
    """Computes what `nn.MultiheadAttention` does, with the same arguments. `split` makes one."""

    q_proj: Any
    k_proj: Any
    v_proj: Any
    out_proj: Any
    bias_k: Tensor | None
    bias_v: Tensor | None
    embed_dim: int
    kdim: int
    vdim: int
    num_heads: int
    dropout: float
    batch_first: bool
    add_zero_attn: bool
    dense_class: type[nn.Module] = nn.MultiheadAttention

    @property
    def in_proj_weight(self) -> Tensor | None:
        """The three weights as one, read-only, where torch's layer would hold them so."""
        if not _is_packed(self):
            return None

        def build() -> Tensor:
            return torch.cat([getattr(self, name).weight for name in PROJECTIONS])

        shape = 3 * self.embed_dim, self.embed_dim
        return LazyWeight.of(next(self.q_proj.parameters()), shape, build)

    @property
    def in_proj_bias(self) -> Tensor | None:
        if (bias := self.q_proj.bias) is None:
            return None

        def build() -> Tensor:
            return torch.cat([getattr(self, name).bias for name in PROJECTIONS])

        return LazyWeight.of(bias, [3 * self.embed_dim], build)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, which must be given too.")
        batched = query.dim() == 3

        def batch_first(x: Tensor) -> Tensor:
            return x[None] if not batched else x if self.batch_first else x.transpose(0, 1)

        q = self._heads(self.q_proj(batch_first(query)))
        k = self._heads(self._extended(self.k_proj(batch_first(key)), self.bias_k))
        v = self._heads(self._extended(self.v_proj(batch_first(value)), self.bias_v))
        mask = self._mask(attn_mask, key_padding_mask, k)
        weights, dropout = None, self.dropout if self.training else 0.0
        if need_weights:
            scores = q / math.sqrt(q.shape[-1]) @ k.mT
            weights = (scores if mask is None else scores + mask).softmax(-1)
            weights = functional.dropout(weights, dropout) if dropout else weights
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, dropout)
        mixed = mixed.transpose(1, 2).flatten(2)
        return self.out_proj(batch_first(mixed) if batched else mixed[0]), weights

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def _extended(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Append the learned position and the zero one, where the layer has them."""
        if bias is not None:
            x = torch.cat([x, bias.to(x.dtype).expand(x.shape[0], -1, -1)], 1)
        return functional.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _mask(self, pairs: Tensor | None, padding: Tensor | None, keys: Tensor) -> Tensor | None:
        """Return what to add to the scores, which are (batch, head, query, key)."""
        masks = []
        if pairs is not None:
            by_head = keys.shape[0], self.num_heads
            masks.append(pairs.unflatten(0, by_head) if pairs.dim() == 3 else pairs)
        if padding is not None:
            masks.append(padding.reshape(keys.shape[0], 1, 1, padding.shape[-1]))
        if not masks:
            return None
        terms = [m if m.is_floating_point() else torch.where(m, -math.inf, 0.0) for m in masks]
        appended = (self.bias_k is not None) + self.add_zero_attn
        return functional.pad(sum(terms[1:], terms[0]), (0, appended)).to(keys.dtype)


def is_attention(layer: nn.Module) -> bool:
    return stock_class(layer) is nn.MultiheadAttention


def projection_weights(layer: Any) -> list[Tensor]:
    """Return the weights of the queries, keys and values of torch's layer."""
    if _is_packed(layer):
        return list(layer.in_proj_weight.chunk(3))
    return [getattr(layer, f"{name}_weight") for name in PROJECTIONS]


def split(layer: Any) -> None:
    """Turn torch's layer into a `SplitAttention` with dense projections, in place."""
    biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    for name, weight, bias in zip(PROJECTIONS, projection_weights(layer), biases, strict=True):
        projection = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
        projection.weight = _parameter([weight])
        if bias is not None:
            projection.bias = _parameter([bias])
        setattr(layer, name, projection.train(layer.training))
        setattr(layer, f"{name}_weight", None)
    layer.in_proj_weight = layer.in_proj_bias = None
    layer.dense_class, layer.__class__ = type(layer), SplitAttention


def join(layer: Any) -> None:
    """Undo `split`. The projections must be dense."""
    layer.__class__ = vars(layer).pop("dense_class", nn.MultiheadAttention)
    parts = [getattr(layer, name) for name in PROJECTIONS]
    packed = _parameter([part.weight for part in parts]) if _is_packed(layer) else None
    layer.register_parameter("in_proj_weight", packed)
    for name, part in zip(PROJECTIONS, parts, strict=True):
        delattr(layer, name)
        layer.register_parameter(f"{name}_weight", part.weight if packed is None else None)
    bias = None if parts[0].bias is None else _parameter([part.bias for part in parts])
    layer.register_parameter("in_proj_bias", bias)


def split_state(state: MutableMapping[str, Any], prefix: str) -> None:
    """Give the state of torch's layer the keys of a `SplitAttention`."""
    for kind in ("weight", "bias"):
        if (packed := state.pop(f"{prefix}in_proj_{kind}", None)) is not None:
            keys = (f"{prefix}{name}.{kind}" for name in PROJECTIONS)
            state.update(zip(keys, packed.tensor_split(3), strict=True))
    for name in PROJECTIONS:
        if f"{prefix}{name}_weight" in state:
            state[f"{prefix}{name}.weight"] = state.pop(f"{prefix}{name}_weight")


def _is_packed(layer: Any) -> bool:
    return layer.kdim == layer.vdim == layer.embed_dim


def _parameter(parts: list[Tensor]) -> nn.Parameter:
    is_trained = any(part.requires_grad for part in parts)
    return nn.Parameter(torch.cat([part.detach() for part in parts]), is_trained)
