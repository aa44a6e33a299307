"""Measures the noise in a loss, whether it comes from rounding or from an inner tolerance."""

import jax
import jax.numpy as jnp

from gradtx.linalg.vectors import matmul


def along_line(points: jax.Array, values: jax.Array, gradients: jax.Array) -> jax.Array:
    """By fourth differences on evenly spaced points, as Moré and Wild do."""
    stride = (points[-1] - points[0]) / (len(points) - 1)
    off_line = points - points[0] - jnp.arange(len(points))[:, None] * stride
    values = values - values[0] - (gradients * off_line).sum(axis=1)
    # A loss that merely bends shows that in its slopes too.
    rough, bent = (abs(jnp.diff(x, 4)).max() for x in (values, matmul(gradients, stride)))
    return jnp.nan_to_num((rough - 4 * bent) / 70**0.5, nan=0, posinf=0, neginf=0)


def of_stairs(
    distances: jax.Array, rises: jax.Array, secants: jax.Array, is_near: jax.Array
) -> jax.Array:
    """A loss that rounds to a staircase stays level against its slope, or rises with none.

    The arguments have a row for each side of a point, and a column for each direction.
    """
    unseen = jnp.where(is_near & (rises == 0), abs(secants) / 2, 0)
    # Over both sides together, a constant error in the gradient cancels.
    chords, slopes = (rises / distances).sum(axis=0), (secants / distances).sum(axis=0)
    unexplained = (chords - abs(slopes)) * distances.min(axis=0) / 4
    jumps = jnp.maximum(unseen, jnp.where(is_near.all(axis=0), unexplained, 0))
    return jnp.where(jnp.isfinite(jumps), jumps, 0).max()
