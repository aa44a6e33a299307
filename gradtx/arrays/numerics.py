"""Squares, roots and norms that neither overflow nor underflow, with finite derivatives at zero."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx.settings import Leaves, Scalar


def binade(*values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A power of two near the largest of `values >= 0`, and its inverse. Scaling by it is exact."""
    dtype = values[0].dtype
    info = jnp.finfo(dtype)
    integer = jnp.dtype(f"int{info.bits}").type
    # A maximum of integers is one instruction. One of floats, which looks out for NaN, is several.
    bits = functools.reduce(lax.max, (lax.bitcast_convert_type(x, integer) for x in values))
    # An exponent that ends in 01 is normal, and flipping its other bits gives the inverse's.
    others = integer((2 * info.maxexp - 4) << info.nmant)
    bits = lax.bitwise_or(lax.bitwise_and(bits, others), integer(1 << info.nmant))
    inverse = lax.bitwise_xor(bits, others)
    return lax.bitcast_convert_type(bits, dtype), lax.bitcast_convert_type(inverse, dtype)


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """The square root, with derivative 0 at 0, where a sum of squares is stationary."""
    return lax.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    root = sqrt(*primals)
    return root, tangents[0] * jnp.where(root == 0, 0, 0.5 / jnp.where(root == 0, 1, root))


def average(mean: jax.Array, x: Scalar, weight: Scalar) -> jax.Array:
    """`(1 - weight) * mean + weight * x`, without rounding `1 - weight`, which would bias it.

    >>> gradtx.extend.average(0.0, 4.0, 0.25)
    1.0
    """
    return mean - weight * mean + weight * x


@jax.jit
def root_of_squares(root: jax.Array, x: jax.Array, loss: Scalar, gain: Scalar) -> jax.Array:
    """`sqrt((1 - loss) * root**2 + gain * x**2)` for non-negative `root` and `x`."""
    scale, inverse = binade(root, x)
    old, new = lax.square(root * inverse), lax.square(x * inverse)
    return sqrt(old - loss * old + gain * new) * scale


@jax.jit
def add_under_root(x: jax.Array, constant: Scalar) -> jax.Array:
    """`sqrt(x**2 + constant)` for non-negative `x`."""
    # Where the square is out of range, or `constant` is zero and it may underflow, `x` will do.
    limit = jnp.where(constant > 0, float(jnp.finfo(x.dtype).max) ** 0.5 / 2, 0)
    return lax.select(x < limit, sqrt(lax.square(x) + constant), x)


def nonzero(x: jax.Array, otherwise: Scalar = 1) -> jax.Array:
    """`x`, made safe to divide by."""
    return jnp.where(x == 0, otherwise, x)


def rms(x: jax.Array, axes: tuple[int, ...] | None = None, eps: Scalar | None = None) -> jax.Array:
    """`sqrt(mean(|x|**2) + eps)` along `axes`, which keep length 1. Squares cannot overflow.

    >>> print(f"{gradtx.extend.rms(jnp.array([[3e30, -3e30]]), (1,))[0, 0]:.0e}")
    3e+30
    """
    root = abs(x) if axes == () else _rms(x, axes)
    return root if eps is None else add_under_root(root, eps)


@jax.jit(static_argnums=1)
def _rms(x: jax.Array, axes: tuple[int, ...] | None) -> jax.Array:
    scale, inverse = binade(abs(lax.stop_gradient(x)).max(axes, keepdims=True))
    return sqrt(squared(x * inverse).mean(axes, keepdims=True)) * scale


def average_rms(rms: jax.Array, x: jax.Array, weight: Scalar) -> jax.Array:
    """`average` for a root mean square: `sqrt((1 - weight) * rms**2 + weight * |x|**2)`.

    >>> print(gradtx.extend.average_rms(jnp.array(0.0), jnp.array(2e30), 0.25))
    1e+30
    """
    return root_of_squares(rms, abs(x), weight, weight)


def squared(x: jax.Array) -> jax.Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def combine(reduce: Callable, terms: Leaves, empty: Scalar) -> jax.Array:
    """Reduce one term for each leaf to a single term.

    XLA would copy a chain of scalar operations into every consumer, which makes compilation
    quadratic in the number of leaves. It computes a reduction once, if the barrier keeps it from
    turning that back into a chain.
    """
    if len(terms) > 1:
        return reduce(lax.optimization_barrier(jnp.stack(terms)), axis=0)
    return terms[0] if terms else jnp.asarray(empty)


@jax.jit
def _peak(x: jax.Array) -> jax.Array:
    return abs(x).max()


@jax.jit
def _sum_of_squares(x: jax.Array, factor: jax.Array) -> jax.Array:
    return squared(x * factor).sum()


def scaled_norm(leaves: Leaves) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The Euclidean norm of all entries as `size * scale`; returns `size, scale, 1 / scale`."""
    scale, inverse = binade(combine(jnp.max, [_peak(lax.stop_gradient(x)) for x in leaves], 0.0))
    squares = combine(jnp.sum, [_sum_of_squares(x, inverse) for x in leaves], 0.0)
    return sqrt(squares), scale, inverse


def norm(leaves: Leaves) -> jax.Array:
    """The Euclidean norm of all entries of all leaves, even if its square is out of range.

    >>> print(f"{gradtx.extend.norm([jnp.array(3e30), jnp.array(4e30)]):.0e}")
    5e+30
    """
    size, scale, _ = scaled_norm(leaves)
    return size * scale


def total(leaves: Leaves) -> jax.Array:
    """The sum of all entries of all leaves, which stays quick to compile for thousands of them.

    >>> print(gradtx.extend.total([jnp.ones(2), jnp.ones((2, 2))]))
    6.0
    """
    return combine(jnp.sum, [x.sum() for x in leaves], 0.0)


def all_zero(leaves: Leaves) -> jax.Array:
    """Whether entries that cannot cancel are all zero. On CPU, `all` takes four times as long."""
    return total(leaves) == 0


def all_finite(leaves: Leaves) -> jax.Array:
    return all_zero([0 * x for x in leaves])


def positions(shape: tuple[int, ...]) -> jax.Array:
    """Each entry's index in row order, built axis by axis so that it shards."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, length in enumerate(shape):
        index = index * length + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


def hash_bits(values: Scalar, seed: Scalar) -> jax.Array:
    """32 bits that look random, from MurmurHash3's finalizer. It compiles far faster than a key."""
    bits = (jnp.uint32(values) + 1) * np.uint32(0x9E3779B9)
    bits += jnp.uint32(seed) * np.uint32(0x632BE5AB)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)


@jax.jit
def round_at_random(x: jax.Array, seed: jax.Array) -> jax.Array:
    """Round to a neighbouring bfloat16 value, with odds that keep the mean. Returns float32."""
    x = x.astype(jnp.float32)
    exact = lax.stop_gradient(x)
    bits = lax.bitcast_convert_type(exact, jnp.uint32) + (hash_bits(positions(x.shape), seed) >> 16)
    rounded = lax.bitcast_convert_type(bits & np.uint32(0xFFFF0000), jnp.float32)
    return jnp.where(jnp.isfinite(x), rounded + (x - exact), x)
