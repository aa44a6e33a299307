"""Loops, and values that may come to differ between the devices of a `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def varying_as(tree: Any, like: Any) -> Any:
    """Each leaf of `tree`, marked as varying over the manual axes on which that of `like` does."""

    def marked(x: Any, other: Any) -> Any:
        axes = jax.typeof(other).mat.varying - jax.typeof(x).mat.varying
        return jax.lax.pcast(x, tuple(axes), to="varying") if axes else x

    return jax.tree.map(marked, tree, like)


def varying_with(fn: Callable, tree: Any) -> Any:
    """`tree`, varying as `fn(tree)` does. Otherwise a gradient would be summed over the devices."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    output = jax.eval_shape(lambda: sum(jnp.sum(x) for x in jax.tree.leaves(fn(tree))))
    return jax.tree.map(lambda x: varying_as(x, output), tree)


def repeat(body: Callable, carry: Any) -> Any:
    """`body` for as long as the carry is `going`. Outside any trace, Python runs the loop."""
    if isinstance(carry.going, jax.core.Tracer):
        return while_loop(lambda carry: carry.going, body, carry)
    while carry.going:
        carry = body(carry)
    return carry


def when(condition: jax.Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """Like `lax.cond`, but under `vmap` it still costs nothing if no member needs it."""
    if not isinstance(condition, jax.core.Tracer):
        return compute() if condition else otherwise
    body: Callable = lambda _: (jnp.array(False), compute())
    return while_loop(lambda carry: carry[0], body, (condition, otherwise))[1]


def while_loop[T](condition: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    """`lax.while_loop`. Under `shard_map`, that needs the carry to vary from the start."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return jax.lax.while_loop(condition, body, carry)

    def step(carry: T) -> T:
        new = varying_as(body(carry), carry)
        going = condition(carry)
        return varying_as(new, jax.tree.map(lambda _: going, new))

    types = lambda tree: [jax.typeof(x).mat for x in jax.tree.leaves(tree)]
    while types(after := jax.eval_shape(step, carry)) != types(carry):
        carry = varying_as(carry, after)
    return jax.lax.while_loop(condition, step, carry)
