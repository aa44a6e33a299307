"""Kronecker factors: moving averages of `G Gᵀ` and `Gᵀ G`, decomposed now and then."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.core.leaves import Layout, real, storage, widen
from gradtx.core.numerics import squared
from gradtx.core.placement import device_count, spread
from gradtx.core.rule import Buffers, Rule, Step
from gradtx.core.settings import Scalar, Tree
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
    # A strided slice, because a gather does not fuse.
    count, n, _ = x.shape
    return jax.lax.slice(x.real.reshape(count, n * n), (0, 0), (count, n * n), (1, n + 1))


def peaks(x: jax.Array) -> jax.Array:
    """Each matrix's largest magnitude, as a unit that cancels out and so needs no derivative."""
    return abs(jax.lax.stop_gradient(x)).max(axis=(1, 2), keepdims=True)


def if_finite(new: jax.Array, old: jax.Array) -> jax.Array:
    """Each matrix of `new`, or of `old` where a decomposition failed."""
    return jnp.where(jnp.isfinite(new).all(axis=(-2, -1), keepdims=True), new, old)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def if_due(refresh: Callable, due: jax.Array, state: Tree) -> Tree:
    """`refresh(state)`, or `state`. `lax.cond` would copy it, and under `vmap` always refresh."""
    once = lambda carry: (jnp.array(False), refresh(carry[1]))
    return jax.lax.while_loop(lambda carry: carry[0], once, (due, state))[1]


@if_due.defjvp
def _if_due_jvp(refresh: Callable, primals: tuple, tangents: tuple) -> tuple:
    # Such a loop has no reverse mode.
    either = lambda state: jax.lax.cond(primals[0], refresh, lambda same: same, state)
    return jax.jvp(either, primals[1:], tangents[1:])


def in_turn(decompose: Callable, matrices: dict, *others: dict) -> dict:
    """Map over trees of batched matrices, with one call for each size, and one call at a time.

    On CPU, jaxlib's batched decompositions block a thread each while they wait for their own
    workers. As many at once as there are cores never return. Only a real data dependence keeps the
    runtime from overlapping them.
    """
    leaves, treedef = jax.tree.flatten(matrices)
    inputs = [leaves, *map(jax.tree.leaves, others)]
    results, sizes = {}, collections.defaultdict(list)
    for index, x in enumerate(leaves):
        sizes[x.shape[1], x.dtype].append(index)
    zero: Scalar = 0.0
    for members in sizes.values():
        near = leaves[members[0]]
        # Each device joins its own shares of the batches, so that no matrix travels.
        shares = [[_dealt(tree[i], device_count(near)) for i in members] for tree in inputs]
        x, *rest = (spread(jax.lax.collapse(jnp.hstack(parts), 0, 2), near) for parts in shares)
        outputs = decompose(x + jnp.asarray(zero, real(x.dtype)), *rest)
        zero = jnp.fmin(abs(outputs[0][0, 0, 0]), 0)
        ends = np.cumsum([part.shape[1] for part in shares[0][:-1]], dtype=int)
        pieces = (jnp.split(_dealt(output, device_count(near)), ends, 1) for output in outputs)
        for index, *parts in zip(members, *pieces, strict=True):
            results[index] = tuple(jax.lax.collapse(p, 0, 2)[: len(leaves[index])] for p in parts)
    return jax.tree.unflatten(treedef, [results[i] for i in range(len(leaves))])


def _dealt(batch: jax.Array, devices: int) -> jax.Array:
    """A row of matrices for each device. Repeats fill the last rows."""
    if len(batch) % devices:
        batch = batch[jnp.arange(len(batch) + -len(batch) % devices) % len(batch)]
    return batch.reshape(devices, -1, *batch.shape[1:])


def observe(factors: dict, x: jax.Array, weight: Scalar, weights: Sides | None = None) -> dict:
    """Add a batch of gradients to the averages, each side's sum weighted along the other side.

    The averages are kept in units of a fading peak, squared, so that they stay in range.
    """
    old = factors["unit"]
    unit = jnp.maximum(old * jnp.sqrt(1 - weight), peaks(x)).astype(old.dtype)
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
    dtype: Any

    def fresh_factors(self, layout: Layout, derived: str) -> Any:
        def for_group(group: Group) -> dict:
            count, leaf = group.shape[0], layout.trainable[group.members[0][0]]
            dtype = storage(group.dtype, self.dtype)
            eye = lambda n: spread(jnp.tile(jnp.eye(n, dtype=dtype), (count, 1, 1)), leaf)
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


def read_factors(step: Step, key: str) -> dict:
    return jax.tree.map(widen, step.state[key])


def write_factors(step: Step, key: str, factors: dict) -> None:
    """Store them as they were from the start: in their own dtype, and split over the devices."""

    def store(path: tuple, new: jax.Array, old: jax.Array) -> jax.Array:
        name = jax.tree_util.keystr(path)
        return new if "unit" in name else spread(step.stored(new, old.dtype, name), new)

    step.state[key] = jax.tree.map_with_path(store, factors, step.state[key])
