"""Kronecker factors: moving averages of `G Gᵀ` and `Gᵀ G`, decomposed now and then."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.core.leaves import Layout, real
from gradtx.core.numerics import squared
from gradtx.core.placement import device_count, spread
from gradtx.core.rule import Buffers, Rule, Step
from gradtx.core.settings import Scalar
from gradtx.linalg.vectors import matmul, nonzero
from gradtx.matrix.views import Choices, Group, groups_of

Sides = dict[str, jax.Array]  # A batch of matrices under "left", under "right", or under both.


def adjoint(x: jax.Array) -> jax.Array:
    return x.mT.conj()


def transform(x: jax.Array, by: Sides) -> jax.Array:
    """`leftᵀ x right`."""
    x = matmul(adjoint(by["left"]), x) if "left" in by else x
    return matmul(x, by["right"]) if "right" in by else x


def diagonal(x: jax.Array) -> jax.Array:
    # A masked sum, because a gather does not fuse.
    return jnp.where(jnp.eye(x.shape[-1], dtype=bool), x.real, 0).sum(axis=-1)


def if_finite(new: jax.Array, old: jax.Array) -> jax.Array:
    """Each matrix of `new`, or of `old` where a decomposition failed."""
    return jnp.where(jnp.isfinite(new).all(axis=(-2, -1), keepdims=True), new, old)


def in_turn(decompose: Callable, matrices: dict, *others: dict) -> dict:
    """Map over trees of batched matrices, each call waiting for the one before.

    On CPU, jaxlib's batched decompositions block a thread each while they wait for their own
    workers. As many at once as there are cores never return. Only a real data dependence keeps the
    runtime from overlapping them.
    """
    zero: Scalar = 0.0

    def call(x: jax.Array, *rest: jax.Array) -> jax.Array:
        nonlocal zero
        # Pad the batch, so that each device decomposes its own share of it.
        rows = jnp.arange(len(x) + -len(x) % device_count(x)) % len(x)
        share = lambda a: spread(a[rows] if len(rows) > len(x) else a, x) if jnp.ndim(a) else a
        result = decompose(*map(share, (x + jnp.asarray(zero, real(x.dtype)), *rest)))[: len(x)]
        zero = jnp.fmin(abs(result[0, 0, 0]), 0)
        return result

    return jax.tree.map(call, matrices, *others)


def kept_apart(factors: dict) -> dict:
    """Factors split over the devices, as they were from the start."""
    return {
        name: {
            part: x if part == "unit" else jax.tree.map(lambda a: spread(a, a), x)
            for part, x in parts.items()
        }
        for name, parts in factors.items()
    }


def observe(factors: dict, x: jax.Array, weight: Scalar, weights: Sides | None = None) -> dict:
    """Add a batch of gradients to the averages, each side's sum weighted along the other side.

    The averages are kept in units of a fading peak, squared, so that they stay in range.
    """
    old = factors["unit"]
    unit = jnp.maximum(old * jnp.sqrt(1 - weight), abs(x).max(axis=(1, 2), keepdims=True)).astype(
        old.dtype
    )
    x, kept = x / nonzero(unit), squared(old / nonzero(unit))
    moments, weights = {}, weights or {}
    for side, other, y in ("left", "right", x), ("right", "left", adjoint(x)):
        if side in factors["moments"]:
            weighted = y * weights[other][:, None, :] if other in weights else y
            past = factors["moments"][side] * kept
            moments[side] = (past + weight * (matmul(weighted, adjoint(y)) - past)).astype(x.dtype)
    return factors | {"unit": unit, "moments": moments}


class Factored(Rule):
    """A rule with one set of factors for each group of blocks, and a matrix derived from each."""

    every: int
    choices: Choices

    def fresh_factors(self, layout: Layout, derived: str) -> Any:
        def for_group(group: Group) -> dict:
            count, leaf = group.shape[0], layout.trainable[group.members[0][0]]
            eye = lambda n: spread(jnp.tile(jnp.eye(n, dtype=group.dtype), (count, 1, 1)), leaf)
            return {
                "unit": jnp.zeros((count, 1, 1), real(group.dtype)),
                "moments": {side: 0 * eye(n) for side, n in group.sides.items()},
                derived: {side: eye(n) for side, n in group.sides.items()},
            }

        return {name: for_group(group) for name, group in groups_of(layout, self.choices).items()}

    def init(self, layout: Layout) -> Buffers:
        yield "refresh_in", jnp.zeros((), jnp.int32)
        yield from super().init(layout)

    def claim_factors(self, step: Step, name: str) -> tuple[str, dict[str, Group], jax.Array]:
        """The factors' key, their groups, and whether they are due to be decomposed."""
        key, clock, groups = (
            step.claim(name),
            step.claim("refresh_in"),
            groups_of(step.layout, self.choices),
        )
        saved = {name: len(factors["unit"]) for name, factors in step.state[key].items()}
        if saved != (needed := {name: group.shape[0] for name, group in groups.items()}):
            raise ValueError(
                f"the state has factors for blocks {saved}, but the gradients need {needed}"
            )
        due = step.state[clock] <= 0
        # The factors change fastest at the start.
        interval = jnp.minimum(1 + step.count // 8, self.every).astype(jnp.int32)
        step.state[clock] = jnp.where(due, interval, step.state[clock]) - 1
        return key, groups, due
