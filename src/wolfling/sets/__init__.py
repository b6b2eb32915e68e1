"""The convex sets that weights can be kept in, one file per geometry."""

from wolfling.sets.base import Ball, ConvexSet
from wolfling.sets.box import Box
from wolfling.sets.lp import L1Ball, L2Ball, LpBall, Simplex
from wolfling.sets.registry import register_set
from wolfling.sets.sparse import GroupKSupport, KSparse, KSupport
from wolfling.sets.spectral import NuclearBall, SpectralBall, SpectralKSupport

__all__ = [
    "Ball",
    "Box",
    "ConvexSet",
    "GroupKSupport",
    "KSparse",
    "KSupport",
    "L1Ball",
    "L2Ball",
    "LpBall",
    "NuclearBall",
    "Simplex",
    "SpectralBall",
    "SpectralKSupport",
    "register_set",
]
