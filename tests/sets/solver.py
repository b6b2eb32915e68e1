"""Each set as constraints for CVXPY, written from its definition and not from our code."""

import math

import cvxpy as cp
import numpy as np

import wolfling as wf


def constraints(shape, x, r):
    """The constraints that keep the matrix variable `x` in the set `shape`, at radius `r`."""
    flat, (rows, columns) = cp.vec(x, order="C"), x.shape

    def k(total):
        return math.ceil(shape.fraction * total - 1e-9)

    def k_support(parts):
        """The squared norm is the least of Σ‖part‖²/θ over 0 ≤ θ ≤ 1 with Σθ ≤ k."""
        share = cp.Variable(len(parts))
        cost = sum(cp.quad_over_lin(part, share[i]) for i, part in enumerate(parts))
        return [cost <= r**2, share <= 1, cp.sum(share) <= k(len(parts))]

    match shape:
        case wf.Box():
            return [cp.abs(x) <= r]
        case wf.L1Ball():
            return [cp.norm1(flat) <= r]
        case wf.L2Ball():
            return [cp.norm2(flat) <= r]
        case wf.LpBall():
            return [cp.pnorm(flat, shape.p) <= r]
        case wf.Simplex():
            return [x >= 0, cp.sum(x) == r]
        case wf.KSparse():
            root = math.sqrt(k(x.size))
            return [cp.abs(x) <= r / root, cp.norm1(flat) <= r * root]
        case wf.KSupport():
            return k_support([flat[i] for i in range(x.size)])
        case wf.GroupKSupport():
            return k_support([x[i] for i in range(rows)])
        case wf.NuclearBall():
            return [cp.normNuc(x) <= r]
        case wf.SpectralKSupport():
            share = cp.Variable((rows, rows), symmetric=True)
            limits = [share << np.eye(rows), cp.trace(share) <= k(min(rows, columns))]
            return [cp.matrix_frac(x, share) <= r**2, *limits]
        case wf.SpectralBall():
            return [cp.sigma_max(x) <= r]


def solve(shape, size, objective):
    """Return the least value of `objective` over the set, and where it is reached."""
    x = cp.Variable(size)
    problem = cp.Problem(cp.Minimize(objective(x)), constraints(shape, x, shape.radius))
    return problem.solve(solver=cp.CLARABEL), x.value
