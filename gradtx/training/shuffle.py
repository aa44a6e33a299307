"""A random order of the examples that is computed one batch at a time, and never stored."""

import math

import jax
import jax.numpy as jnp

from gradtx.arrays.numerics import hash_bits


def shuffled(places: jax.Array, count: int, seed: jax.Array) -> jax.Array:
    """The examples at these places of a permutation of `range(count)`.

    A Feistel network permutes the smallest square that holds `count`. A result outside the range
    goes through it again.
    """
    side = math.isqrt(count - 1) + 1

    def permute(index: jax.Array) -> jax.Array:
        left, right = index // side, index % side
        for turn in range(6):
            left, right = right, (left + hash_bits(right + turn * side, seed) % side) % side
        return left * side + right

    def again(carry: tuple) -> tuple:
        index = jnp.where(carry[1], permute(carry[0]), carry[0])
        return index, index >= count

    start = places.astype(jnp.uint32), jnp.ones(places.shape, bool)
    return jax.lax.while_loop(lambda carry: carry[1].any(), again, start)[0]
