"""Moves numbers between the lanes of vectors, mostly within *quads* of four lanes."""

from wolfling.jit.values import Value
from wolfling.kernels.sparse.job import QUAD


def from_quads(quads: list[Value]) -> list[Value]:
    """Transpose a quad for each lane into four vectors."""
    return _transpose_quads([_join(quads[i::QUAD]) for i in range(QUAD)])


def to_columns(rows: list[Value]) -> list[Value]:
    """Return a vector for each lane. There are four rows, or as many as lanes."""
    groups = [_transpose_quads(rows[i : i + QUAD]) for i in range(0, len(rows), QUAD)]
    # Quad `q` of vector `i` of each group is now a part of the column `QUAD * q + i`.
    columns = [_gather_quads([group[i] for group in groups]) for i in range(QUAD)]
    return [columns[lane % QUAD][lane // QUAD] for lane in range(rows[0].lanes)]


def sum_lanes(vectors: list[Value]) -> Value:
    """Return a vector with the sum of each of one, two or four vectors."""
    count = len(vectors)
    while half := len(vectors) // 2:
        pairs = (_interleave(vectors[i], vectors[i + half]) for i in range(half))
        vectors = [low + high for low, high in pairs]
    (total,) = vectors
    while (half := total.lanes // 2) >= count:
        total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
    return total


def _transpose_quads(rows: list[Value]) -> list[Value]:
    """Transpose each 4 × 4 square of four vectors, by interleaving them twice."""
    for _ in range(2):
        rows = [part for i in (0, 1) for part in _interleave(rows[i], rows[i + 2])]
    return rows


def _interleave(a: Value, b: Value) -> tuple[Value, Value]:
    """Return `a0 b0 a1 b1` and `a2 b2 a3 b3` for every quad."""
    quads, sides = range(0, a.lanes, QUAD), (0, a.lanes)
    low, high = (
        a.shuffle([quad + i + side for quad in quads for i in pair for side in sides], b)
        for pair in ((0, 1), (2, 3))
    )
    return low, high


def _gather_quads(vectors: list[Value]) -> list[Value]:
    """Return the vectors' first quads as one, then their second, and so on."""
    lanes = vectors[0].lanes
    if len(vectors) == 1:
        return [vectors[0].shuffle(range(quad, quad + QUAD)) for quad in range(0, lanes, QUAD)]
    even, odd = ([i for i in range(2 * lanes) if i // QUAD % 2 == side] for side in (0, 1))
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [a.shuffle(quads, b) for quads in (even, odd) for a, b in pairs]
    return vectors


def _join(parts: list[Value]) -> Value:
    while len(parts) > 1:
        lanes = range(2 * parts[0].lanes)
        parts = [a.shuffle(lanes, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
