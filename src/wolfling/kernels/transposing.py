"""Transposes vectors in registers."""

from wolfling.jit.values import Value


def transposed(vectors: list[Value]) -> list[Value]:
    """Transpose a square by interleaving its halves, once for each bit of its side."""
    side, half = len(vectors), len(vectors) // 2
    for _ in range(side.bit_length() - 1):
        vectors = [
            low.shuffle((start + i // 2 + side * (i % 2) for i in range(side)), high)
            for low, high in zip(vectors[:half], vectors[half:], strict=True)
            for start in (0, half)
        ]
    return vectors
