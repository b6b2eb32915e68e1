"""`nn.MultiheadAttention` with its projections as layers, so that each can be made sparse."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class SplitAttention(nn.Module):
    """Computes what `nn.MultiheadAttention` does in evaluation mode, with the same arguments."""

    in_proj_bias = None  # This keeps torch's transformer layers off their fused, dense path.

    def __init__(self, dense: nn.MultiheadAttention) -> None:
        super().__init__()
        if dense.in_proj_weight is None:
            weights = dense.q_proj_weight, dense.k_proj_weight, dense.v_proj_weight
        else:
            weights = dense.in_proj_weight.chunk(3)
        biases = (None,) * 3 if dense.in_proj_bias is None else dense.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = map(_linear, weights, biases)
        self.out_proj = _linear(dense.out_proj.weight, dense.out_proj.bias)
        self.bias_k, self.bias_v = dense.bias_k, dense.bias_v
        self.num_heads, self.batch_first = dense.num_heads, dense.batch_first
        self.add_zero_attn = dense.add_zero_attn
        self.eval()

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
        weights = None
        if need_weights:
            scores = q / math.sqrt(q.shape[-1]) @ k.mT
            weights = (scores if mask is None else scores + mask).softmax(-1)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        mixed = mixed.transpose(1, 2).flatten(2)
        return self.out_proj(batch_first(mixed) if batched else mixed[0]), weights

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def _extended(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Append the learned position and the zero one, where the layer has them."""
        if bias is not None:
            x = torch.cat([x, bias.expand(x.shape[0], -1, -1)], 1)
        return functional.pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _mask(self, pairs: Tensor | None, padding: Tensor | None, keys: Tensor) -> Tensor | None:
        """Return what to add to the scores, which are (batch, head, query, key)."""
        masks = []
        if pairs is not None:
            masks.append(pairs.unflatten(0, (-1, self.num_heads)) if pairs.dim() == 3 else pairs)
        if padding is not None:
            masks.append(padding.reshape(keys.shape[0], 1, 1, -1))
        if not masks:
            return None
        terms = [m if m.is_floating_point() else torch.where(m, -math.inf, 0.0) for m in masks]
        appended = (self.bias_k is not None) + self.add_zero_attn
        return functional.pad(sum(terms[1:], terms[0]), (0, appended))


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
    return layer
