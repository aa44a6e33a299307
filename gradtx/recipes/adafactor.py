"""Adafactor, by Shazeer and Stern (2018). Its state is reduced along axes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from gradtx import extend
from gradtx.extend import Buffer, Buffers, Context, Declared, Layout, Leaves, Setting, rms


class FactoredRms(extend.Rule):
    """Divides by the outer product of a moving RMS for each row and one for each column."""

    weight: Setting
    eps: Setting
    min_size: int | None

    def _axes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...] | None]:
        order = np.argsort(shape).tolist()
        if self.min_size is None or len(shape) < 2 or shape[order[-2]] < self.min_size:
            return {"row_rms": None, "column_rms": ()}  # Each entry is a column of its own.
        return {"row_rms": (order[-1],), "column_rms": (order[-2],)}

    def buffers(self, layout: Layout) -> Declared:
        axes = lambda name: [self._axes(shape)[name] for shape in layout.shapes]
        return {name: Buffer("magnitude", axes=axes(name)) for name in ("row_rms", "column_rms")}

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        def observe(x: jax.Array, old: jax.Array | None, name: str) -> jax.Array | None:
            size = rms(x, self._axes(x.shape)[name], self.eps)
            return None if old is None else extend.average_rms(old, size, self.weight)

        def divide(x: jax.Array, row: jax.Array | None, column: jax.Array) -> jax.Array:
            tiny = jnp.finfo(column.dtype).tiny
            if row is None:
                return x / jnp.maximum(column, tiny)
            row_factor = rms(row, self._axes(x.shape)["column_rms"]) / jnp.maximum(row, tiny)
            # XLA would keep a copy of a whole quotient, but recomputes a product.
            return x * (1 / jnp.maximum(column, tiny)) * row_factor

        new = {k: extend.map_leaves(observe, (inputs, old), [k]) for k, old in buffers.items()}
        return extend.map_leaves(divide, (inputs, new["row_rms"], new["column_rms"])), new


@gradtx.recipe
def scale_by_factored_rms(
    power: Setting, offset: Setting, eps: Setting, min_size: int | None
) -> extend.Rule:
    steps = lambda count: jnp.maximum(count - offset, 0) + 1.0
    return FactoredRms(extend.derive(lambda t, power: t**-power, steps, power), eps, min_size)


def _rms_above(x: jax.Array, floor: Setting) -> jax.Array:
    """For directions and parameters, whose squares are in range. `rms` takes one more pass."""
    return jnp.sqrt(jnp.maximum((x * x.conj()).real.mean(), floor**2))


def _clip_rms(x: jax.Array, threshold: Setting) -> jax.Array:
    return x * (threshold / _rms_above(x, threshold))


def _times_rms(x: jax.Array, param: jax.Array) -> jax.Array:
    return x * _rms_above(param, 1e-3)


@gradtx.recipe
def adafactor(
    learning_rate: extend.OptionalRate = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: extend.Rate = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: extend.OptionalRate = 1.0,
    momentum: extend.OptionalDecay = None,
    dtype_momentum: Any = jnp.float32,
    weight_decay_rate: extend.OptionalRate = None,
    eps: extend.NonNegative = 1e-30,
    factored: bool = True,
    weight_decay_mask: extend.Mask = None,
) -> gradtx.Transformation:
    """Adafactor: RMSProp that keeps one RMS for each row and each column of a large matrix.

    The newest gradient has weight `t**-decay_rate` at step `t`, counted from `decay_offset`. Each
    leaf's direction is clipped to an RMS of `clipping_threshold`, then multiplied by the RMS of its
    parameters. The learning rate does not scale the weight decay. State: m + n numbers for an
    m × n matrix with both sides of at least `min_dim_size_to_factor`, and otherwise one buffer.

    >>> gradtx.state_bytes(gradtx.adafactor(1e-2), jnp.zeros((1000, 1000)))
    8004
    """
    min_size = min_dim_size_to_factor if factored else None
    stages = [scale_by_factored_rms(decay_rate, decay_offset, eps, min_size)]
    if clipping_threshold is not None:
        stages.append(gradtx.leafwise(_clip_rms, clipping_threshold))
    if multiply_by_parameter_scale:
        stages.append(gradtx.parallel(_times_rms, gradtx.identity(), gradtx.parameters()))
    stages.append(gradtx.scale_by_learning_rate(learning_rate))
    if momentum is not None:
        stages.append(gradtx.scale_by_ema(momentum, dtype=dtype_momentum))
    if weight_decay_rate is not None:
        stages.append(gradtx.shrink_weights(weight_decay_rate, weight_decay_mask))
    return gradtx.chain(*stages)
