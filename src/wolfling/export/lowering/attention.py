"""Attention, as one step that never stores all of its scores."""

import math
from typing import Any

import torch

from wolfling.export.arrays import Array, Role, View
from wolfling.export.errors import Unsupported
from wolfling.export.graph import Graph
from wolfling.export.lowering.rules import Call, lowers
from wolfling.export.sizes import is_fixed
from wolfling.export.steps import Attention
from wolfling.jit.values import where
from wolfling.kernels.dense import Tile


@lowers("scaled_dot_product_attention")
def attention(
    call: Call,
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Array:
    if dropout_p:
        raise Unsupported("with dropout, which draws random numbers")
    graph, batch, (queries, features) = call.graph, call.shape[:-2], query.shape[-2:]
    query, keys = graph.stored(query).expand((*batch, queries, features)), key.shape[-2]
    # The result takes the layout of the queries, which suits the kernel that made those.
    order = query.order()
    if queries == 1 or order[-1] != query.rank - 2:
        order = [*(dim for dim in order if dim != query.rank - 1), query.rank - 1]
        value = graph.along(value, -1, overread=True)
    result = graph.allocate(call.shape, order=order)
    mask = attn_mask and graph.once((attn_mask, Attention), lambda: _additive(graph, attn_mask))

    views = [result, query, graph.stored(key), graph.stored(value)]
    views += [mask.expand((*batch, queries, keys))] if mask else []
    if enable_gqa:  # Split the heads into the groups that share a key.
        groups = key.shape[-3]
        batch = (*batch[:-1], groups, batch[-1] // groups)
        views = [_by_group(view, groups) for view in views]
    target, query, key, value, *masks = (x.expand((*batch, *x.shape[-2:])) for x in views)

    tile = Tile.choose(graph.target, queries if is_fixed(queries) else None)
    scratch = graph.allocate(((features + keys) * tile.width,), role=Role.SCRATCH)
    scale = features**-0.5 if scale is None else scale
    mask = masks[0] if masks else None
    graph.add(Attention(target, query, key, value, mask, scale, is_causal, tile, scratch))
    return result


def _additive(graph: Graph, mask: Array) -> View:
    """Store what to add to the scores, with the queries innermost, as the kernel has them."""
    if mask.dtype == torch.bool:
        mask = graph.apply(lambda site, x: where(x, 0.0, -math.inf), torch.float32, mask)
    mask = mask.pick([None, 0]) if mask.rank == 1 else mask
    return graph.compact(mask, [*range(mask.rank - 2), mask.rank - 1, mask.rank - 2])


def _by_group(view: View, groups: int) -> View:
    return view.reshaped((*view.shape[:-3], groups, view.shape[-3] // groups, *view.shape[-2:]))
