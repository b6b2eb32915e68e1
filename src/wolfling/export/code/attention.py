"""Attention on one panel of queries at a time, which lie along the lanes.

The scores are then `keys @ queriesᵀ`, and the softmax is arithmetic on full vectors.
"""

import math

from wolfling.export.arrays import View
from wolfling.export.code.site import Site, StepFunction
from wolfling.export.sizes import is_fixed
from wolfling.export.steps import Attention
from wolfling.jit.elementary import exp2
from wolfling.jit.values import F32, Operand, Value, ceil_div, fma, maximum, minimum, vector, where
from wolfling.kernels.dense import Matrix, Tile


class AttentionStep:
    def __init__(self, f: StepFunction, step: Attention) -> None:
        self.f, self.step, self.tile, self.floats = f, step, step.tile, vector(F32, f.lanes)
        self.batch = range(step.target.rank - 2)
        self.features = f.size(step.query.shape[-1])
        self.packed = f.start_of(step.scratch)
        self.scores = f.at(self.packed, F32, self.features * self.tile.width)
        self.inverses = f.array(F32, self.tile.width)

    def write(self) -> None:
        f, step, width = self.f, self.step, self.tile.width
        queries, keys = f.size(step.query.shape[-2]), f.size(step.key.shape[-2])
        panels = ceil_div(queries, width)
        with f.loop(*f.share(f.count(step.target, self.batch) * panels)) as item:
            self.head, self.first = item // panels, item % panels * width
            self.queries = minimum(queries - self.first, width)
            self.keys = minimum(keys, self.first + self.queries) if step.is_causal else keys
            self.write_scores()
            with f.loop(0, self.queries, f.lanes) as query:
                self.write_softmax(query)
            if step.target.strides[-2] == 1:
                self.write_outputs_by_query()
            else:
                self.write_outputs_by_feature()

    def matrix(self, view: View, first_row: Operand = 0) -> Matrix:
        address = self.f.address(view, (self.batch, self.head), ([-2], first_row))
        return Matrix(address, *map(self.f.size, view.strides[-2:]))

    def site(self) -> Site:
        return Site(self.f).at(self.batch, self.head)

    def write_scores(self) -> None:
        f, step, tile = self.f, self.step, self.tile
        panel = tile.packed(self.packed, self.features)
        queries = self.matrix(step.query, self.first).transposed()
        tile.pack(f, queries, self.features, self.queries, panel)
        scale = f.convert(f.size(step.scale), F32)

        def ending(sums: Value, key: Value, query: Value, mask: Value | None) -> None:
            site = self.site().at([-1], key).vector_at([-2], self.first + query, mask)
            scores = fma(sums, scale, site.value(step.mask)) if step.mask else sums * scale
            if step.is_causal:
                is_visible = f.lane_numbers(f.lanes) >= key - self.first - query
                scores = where(is_visible, scores, -math.inf)
            f.put(scores, self.scores, key * tile.width + query)

        shape = self.keys, self.features, self.queries
        tile.multiply(f, self.matrix(step.key), panel, shape, ending)

    def write_softmax(self, query: Value) -> None:
        """Leave the weights unscaled. As in torch, a query that may see no key gives zeros."""
        f, width = self.f, self.tile.width
        scores = f.at(self.scores, F32, query)
        highest, total = f.variable(-math.inf, self.floats), f.variable(0, self.floats)
        with f.loop(0, self.keys) as key:
            highest.value = maximum(highest.value, f.get(scores, self.floats, key * width))
        peak = where(highest.value == -math.inf, 0, highest.value)
        with f.loop(0, self.keys) as key:
            weights = exp2((f.get(scores, self.floats, key * width) - peak) * math.log2(math.e))
            f.put(weights, scores, key * width)
            total.value += weights
        f.put(where(total.value == 0, 0, 1 / total.value), self.inverses, query)

    def write_outputs_by_query(self) -> None:
        f, step = self.f, self.step

        def ending(sums: Value, feature: Value, query: Value, mask: Value | None) -> None:
            site = self.site().at([-1], feature).vector_at([-2], self.first + query, mask)
            site.store(step.target, sums * f.get(self.inverses, self.floats, query))

        shape = f.size(step.value.shape[-1]), self.keys, self.queries
        weights = self.tile.packed(self.scores, self.keys)
        self.tile.multiply(f, self.matrix(step.value).transposed(), weights, shape, ending)

    def write_outputs_by_feature(self) -> None:
        f, step, features = self.f, self.step, self.step.value.shape[-1]
        tile = Tile.choose(f.target, features if is_fixed(features) else None)

        def ending(sums: Value, query: Value, feature: Value, mask: Value | None) -> None:
            site = self.site().at([-2], self.first + query).vector_at([-1], feature, mask)
            site.store(step.target, sums * f.get(self.inverses, F32, query))

        weights = Matrix(self.scores, self.tile.width).transposed()
        values = tile.in_place(self.matrix(step.value))
        tile.multiply(f, weights, values, (self.queries, self.keys, f.size(features)), ending)
