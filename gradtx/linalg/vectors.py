"""Vectors as lists of real arrays. Nothing here joins the arrays, except `ravel` and its users."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import cast, wide, widen
from gradtx.arrays.loops import varying_as
from gradtx.arrays.loops import when as when
from gradtx.arrays.numerics import all_zero, combine, hash_bits, positions
from gradtx.arrays.numerics import nonzero as nonzero
from gradtx.arrays.placement import device_count, replicated, split_like
from gradtx.core.leaves import Layout
from gradtx.settings import Leaves, Scalar, Tree

type Vector = Leaves
type Product = Callable[[Vector], Vector]

_LONG = 4096  # Entries. A shorter sum takes XLA several kernels.

# GPUs and TPUs multiply float32 matrices at lower precision unless asked.
matmul = functools.partial(jnp.matmul, precision="highest")
tensordot = functools.partial(jnp.tensordot, precision="highest")


def full_precision() -> contextlib.AbstractContextManager:
    """A context in which the user's loss has full-precision products, unless the user chose."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def split_complex(leaves: Leaves) -> Vector:
    return [part for x in leaves for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]


class Space:
    """The real vector space of a tree's trainable leaves. A complex leaf is two real ones."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @functools.cached_property
    def point(self) -> Vector:
        return self.split(self.layout.arrays)

    def split(self, leaves: Leaves) -> Vector:
        pairs = zip(leaves, self.layout.arrays, strict=True)
        return split_complex([cast(x, like.dtype) for x, like in pairs])

    def join(self, vector: Vector) -> Leaves:
        parts = iter(vector)
        return [
            jax.lax.complex(next(parts), next(parts)) if jnp.iscomplexobj(like) else next(parts)
            for like in self.layout.arrays
        ]

    def params(self, vector: Vector) -> Tree:
        """The whole parameter tree at a point."""
        return self.layout.restore(self.join(vector))

    def tree(self, vector: Vector) -> Tree:
        """A direction as a tree, with `None` at the leaves that cannot be trained."""
        return self.layout.place(self.join(vector))

    def vector(self, tree: Tree, what: str) -> Vector:
        return self.split(self.layout.pick(tree, what))


class JoinedSpace(Space):
    """The same space with all its entries in one array, so that no work repeats for each leaf."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._parts = split_complex(layout.arrays)

    def split(self, leaves: Leaves) -> Vector:
        return [ravel(super().split(leaves))]

    def join(self, vector: Vector) -> Leaves:
        return super().join(unravel(vector[0], self._parts))


def outputs_as_vector(tree: Tree) -> Vector:
    return split_complex([widen(1.0 * jnp.asarray(x)) for x in jax.tree.leaves(tree)])


def size(x: Vector) -> int:
    return sum(leaf.size for leaf in x)


def dtype_of(x: Vector) -> np.dtype:
    """The dtype of scalars such as inner products."""
    return jnp.result_type(jnp.float32, *x)


def epsilon(*arrays: jax.Array) -> float:
    """The relative resolution of the coarsest of the arrays."""
    return max(float(jnp.finfo(x.dtype).eps) for x in arrays or [jnp.float32(0)])


def each(fn: Callable, *vectors: Vector) -> Vector:
    """Apply `fn` leaf by leaf, keeping the first vector's dtypes."""
    return [cast(fn(*leaves), leaves[0].dtype) for leaves in zip(*vectors, strict=True)]


def dot(a: Vector, b: Vector) -> jax.Array:
    # Unlike `vdot`, this gathers no sharded array.
    return combine(jnp.sum, [(x * y).sum() for x, y in zip(a, b, strict=True)], jnp.float32(0))


def scaled(factor: Scalar, x: Vector) -> Vector:
    return each(lambda a: factor * a, x)


def add_scaled(x: Vector, factor: Scalar, y: Vector) -> Vector:
    return each(lambda a, b: a + factor * b, x, y)


def difference(a: Vector, b: Vector) -> Vector:
    return each(jnp.subtract, a, b)


def zeros_like(x: Vector) -> Vector:
    return each(jnp.zeros_like, x)


def masked(x: Vector, keep: Vector | None) -> Vector:
    """`x`, with zeros wherever `keep` has them."""
    return x if keep is None else each(lambda a, k: jnp.where(k, a, 0), x, keep)


def everywhere(test: Callable, *vectors: Vector) -> jax.Array:
    return all_zero([jnp.float32(~test(*leaves)) for leaves in zip(*vectors, strict=True)])


def equal(a: Vector, b: Vector) -> jax.Array:
    """Whether two vectors are the same, and finite."""
    return all_zero([abs(x - y) for x, y in zip(a, b, strict=True)])


def peak(x: Vector) -> jax.Array:
    return combine(jnp.max, [abs(leaf).max() for leaf in x], jnp.float32(0))


def least(x: Vector) -> jax.Array:
    return combine(jnp.min, [leaf.min() for leaf in x], jnp.inf)


def select(condition: jax.Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def project(stacks: Leaves, x: Vector) -> jax.Array:
    """The inner products of `x` with several vectors, whose leaves are stacked along axis 0."""

    def products(stack: jax.Array, leaf: jax.Array) -> jax.Array:
        if device_count(leaf) > 1:  # Flattening would gather it.
            return (stack * leaf).sum(axis=range(1, stack.ndim))
        rows, flat = stack.reshape(len(stack), -1), leaf.ravel()
        # On CPU a long matrix-vector product takes three times as long, and copies bfloat16.
        return matmul(rows, flat) if len(flat) < _LONG else (rows * flat).sum(axis=1)

    return combine(jnp.sum, list(map(products, stacks, x)), jnp.float32(0))


def with_row(stacks: Leaves, row: Scalar, x: Vector) -> Leaves:
    written = each(lambda rows, a: jax.lax.dynamic_update_index_in_dim(rows, a, row, 0), stacks, x)
    # XLA would repeat the write for each reader, on a copy of the whole stack.
    return jax.lax.optimization_barrier(written)


def expand(weights: jax.Array, stacks: Leaves) -> Vector:
    """The weighted sum of such vectors."""
    return [tensordot(cast(weights, wide(stack.dtype)), stack, 1) for stack in stacks]


def pseudorandom(x: Vector, seed: Scalar = 0) -> Vector:
    """A fixed vector with entries spread over [-1, 1] and no pattern that a problem would share."""
    vector = []
    for number, leaf in enumerate(x):
        bits = hash_bits(positions(leaf.shape), hash_bits(np.uint32(number), seed))
        vector.append(jnp.zeros_like(leaf) + (bits.astype(leaf.dtype) / 2.0**31 - 1))
    return vector


def check_dense(n: int, limit: int, method: str, instead: str) -> None:
    if n > limit:
        raise ValueError(
            f"{method} keeps a dense matrix, so it takes at most {limit:,} parameters, "
            f"not {n:,}: use {instead}"
        )


def ravel(x: Vector) -> jax.Array:
    return jnp.concatenate([replicated(leaf).ravel() for leaf in x] or [jnp.zeros(0, jnp.float32)])


def unravel(flat: jax.Array, like: Vector) -> Vector:
    parts = jnp.split(flat, np.cumsum([math.prod(leaf.shape) for leaf in like[:-1]], dtype=int))
    return [
        varying_as(split_like(cast(p.reshape(leaf.shape), leaf.dtype), leaf), leaf)
        for p, leaf in zip(parts, like, strict=False)
    ]


def dense(product: Product, like: Vector) -> jax.Array:
    """The matrix of a linear map, with one row for each entry of `like`: its transpose."""
    n = size(like)

    def row(index: jax.Array) -> jax.Array:
        return ravel(product(unravel(jnp.arange(n) == index, like)))

    # Every row in flight holds its own copy of the function's intermediate values.
    batches = -(-n // 32)
    rows = jnp.arange(batches * -(-n // batches)).reshape(batches, -1)
    if batches == 1:
        return jax.vmap(row)(rows[0])
    return jax.lax.map(jax.vmap(row), rows).reshape(rows.size, -1)[:n]
