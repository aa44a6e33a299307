"""Decompositions that stay quick when `vmap` makes thousands of tiny ones.

LAPACK takes a batch one matrix at a time, at microseconds each. Jacobi's method, with the batch on
the last axis, works on several matrices in each instruction.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.loops import varying_as, while_loop
from gradtx.arrays.numerics import nonzero

_LARGEST, _FEWEST_MATRICES = 5, 64
_MOST_SWEEPS = 15


def _jacobi(matrices: jax.Array, inner: Callable) -> tuple[jax.Array, ...]:
    """Rotates pairs of columns until they are orthogonal.

    `inner` gives the terms of the inner product of two columns, each as its part in the matrix and
    its part in the rotation. The results are the columns' ascending products with themselves, the
    rotated matrices and the rotations.
    """
    n, dtype = matrices.shape[-1], matrices.dtype
    eps, rounds, places = jnp.finfo(dtype).eps, n - 1 + n % 2, np.arange(n)[:, None]
    half = np.sign(places - (n - 1) / 2).astype(dtype)  # The middle column has no partner.
    # Python's `sum`, since XLA would make a library call of each reduction.
    product: Callable = lambda a, b: sum(inner(jnp.split(a, 2), jnp.split(b, 2)))

    def rotate(carry: tuple) -> tuple:
        columns, quiet, done = carry
        partners = columns[:, ::-1]
        squares, overlap = product(columns, columns), product(columns, partners)
        gap, overlap = squares - squares[::-1], abs(half) * (overlap + overlap[::-1])
        root = jnp.where(gap == 0, half, jnp.sign(gap)) * jnp.sqrt(gap**2 + overlap**2)
        tangent = overlap / nonzero(gap + root)
        columns = (columns + tangent * partners) * jax.lax.rsqrt(1 + tangent**2)
        # Each column meets a new partner. Of an even number, the first stays in its place.
        staying, moving = jnp.split(columns, [n - rounds], axis=1)
        columns = jnp.hstack([staying, jnp.roll(moving, 1, axis=1)])
        # A sweep squares the angles, so one of small angles is the last.
        matters = (tangent**2 > eps) & (overlap**2 > eps**2 * abs(squares * squares[::-1]))
        return columns, jnp.where(matters.any(), 0, quiet + 1), done + 1

    identities = varying_as(jnp.broadcast_to(np.eye(n, dtype=dtype), matrices.shape), matrices)
    columns = jnp.moveaxis(jnp.hstack([matrices, identities]), 0, -1)
    going = lambda carry: (carry[1] < rounds) & (carry[2] < _MOST_SWEEPS * rounds)
    columns = while_loop(going, rotate, (columns, 0, 0))[0]

    squares = product(columns, columns)
    precedes: Callable = lambda i: jnp.where(
        i < places, squares[i] <= squares, squares[i] < squares
    )
    ranks: Any = sum(precedes(i).astype(jnp.int32) for i in range(n))
    sort: Callable = lambda x: sum(
        jnp.where(ranks[i] == places, x[..., i, None, :], 0) for i in range(n)
    )
    return sort(squares).T, *jnp.split(jnp.moveaxis(sort(columns), -1, 0), 2, axis=1)


def _jacobi_svd(matrices: jax.Array) -> tuple:
    unit = nonzero(abs(matrices).max(axis=(1, 2), keepdims=True))
    squares, rotated, right = _jacobi(matrices / unit, lambda a, b: a[0] * b[0])
    singular = jnp.sqrt(squares)
    return rotated / nonzero(singular)[:, None], singular * unit[:, 0], right


def _jacobi_eigh(matrices: jax.Array) -> tuple:
    unit = nonzero(abs(matrices).max(axis=(1, 2), keepdims=True))
    values, _, vectors = _jacobi(matrices / unit, lambda a, b: a[0] * b[1])
    return values * unit[:, 0], vectors


def _in_large_batches(side_by_side: Callable) -> Callable[[Callable], Callable]:
    def decorate(decompose: Callable) -> Callable:
        batchable = jax.custom_batching.custom_vmap(decompose)

        @batchable.def_vmap
        def _(count: int, _: list, matrices: jax.Array) -> tuple:
            outputs = (side_by_side if count >= _FEWEST_MATRICES else jax.vmap(decompose))(matrices)
            return outputs, (True,) * len(outputs)

        @functools.wraps(decompose)
        def choose(matrix: jax.Array) -> tuple:
            is_tiny = 1 < len(matrix) == len(matrix.T) <= _LARGEST
            return batchable(matrix) if is_tiny else decompose(matrix)

        return choose

    return decorate


@_in_large_batches(_jacobi_svd)
def svd(matrix: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The left vectors, the singular values in ascending order, and the right vectors."""
    if len(matrix) < len(matrix.T):  # LAPACK is quicker on tall matrices.
        return svd(matrix.T)[::-1]
    left, singular, right = jnp.linalg.svd(matrix, full_matrices=False)
    return left[:, ::-1], singular[::-1], right.T[:, ::-1]


@_in_large_batches(_jacobi_eigh)
def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The ascending eigenvalues of a symmetric matrix, and its eigenvectors."""
    values, vectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return values, vectors
