"""KL-Shampoo, by Lin, Lowe, Dangel, Eschenhagen, Xu and Grosse (2025), with steps of fixed size."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import gradtx
from gradtx import extend
from gradtx.extend import Buffers, Context, Leaves, Setting, Side, average, coarse_matmul

POWER, DAMPING, RMS = 0.7, 0.15, 0.2
RATES = {"embedding": 4.0, "vector": 0.5}


def _spectrum(moment: Array) -> Array:
    """The eigenvalues over their geometric mean, plus a damping.

    Noise lifts the many small eigenvalues and so that mean: noisy gradients are whitened less.
    """
    values = abs(moment if moment.ndim == 1 else moment.ravel()[:: len(moment) + 1])
    logs = jnp.log(values / jnp.maximum(values.mean(), 1e-30) + 1e-4)
    return jnp.exp(logs - logs.mean()) + DAMPING


def _squared(x: Array) -> Array:
    return (x * x.conj()).real


def _rotate(x: Array, left: Array | None, right: Array | None) -> Array:
    x = x if left is None else coarse_matmul(left.conj().T, x)
    return x if right is None else coarse_matmul(x, right)


class Whiten(extend.BlockRule):
    """The mean and both moments are kept in the eigenbasis, in units of recent gradients."""

    momentum_weight: Setting
    moment_weight: Setting
    eps: Setting

    def start(self, rows: Side, columns: Side, dtype: np.dtype) -> dict:
        sides = {"left": rows, "right": columns}
        return {
            "unit": jnp.zeros((), dtype).real,
            "mean": jnp.zeros((rows.size, columns.size), dtype),
            # A side with no basis keeps the diagonal alone.
            "moments": {k: jnp.zeros([x.size] * (1 + x.factored), dtype) for k, x in sides.items()},
            "bases": {k: jnp.eye(x.size, dtype=dtype) for k, x in sides.items() if x.factored},
        }

    def step(self, x: Array, state: dict) -> tuple[Array, dict]:
        # The unit fades no faster than what is measured in it, which so stays in range.
        fading = jnp.maximum(1 - self.momentum_weight, (1 - self.moment_weight) ** 0.5)
        size = (abs(x) / x.size).sum()
        level = jnp.maximum(jnp.maximum(size, fading * state["unit"]), jnp.finfo(x.dtype).tiny)
        last_unit, unit = jax.lax.stop_gradient((state["unit"], level))
        kept, old = last_unit / unit, state["moments"]
        left, right = map(state["bases"].get, ("left", "right"))
        x = _rotate(x / unit, left, right)

        def observe(moment: Array, rows: Array, other: Array) -> Array:
            white = rows * _spectrum(other) ** -0.5
            is_full = moment.ndim == 2
            new = coarse_matmul(white, white.conj().T) if is_full else _squared(white).sum(axis=1)
            return average(kept**2 * moment, new, self.moment_weight)

        moments = {
            "left": observe(old["left"], x, old["right"]),
            "right": observe(old["right"], x.conj().T, old["left"]),
        }
        mean = average(kept * state["mean"], x, self.momentum_weight)
        ahead = average(mean, x, self.momentum_weight / 2)  # Half of Nesterov's correction.
        of_rows, of_columns = (_spectrum(moment) ** -POWER for moment in moments.values())
        direction = ahead * jnp.outer(of_rows, of_columns)

        # A step of fixed size would go on after the gradient has died.
        fade = jnp.minimum(16 * size, level) / (level + self.eps)
        direction *= fade * RMS * jax.lax.rsqrt(_squared(direction).mean() + 1e-20)
        back = (basis if basis is None else basis.conj().T for basis in (left, right))
        return _rotate(direction, *back), {"unit": level, "mean": mean, "moments": moments}

    @staticmethod
    def refresh(state: dict) -> dict:
        moments, bases, turns = dict(state["moments"]), {}, {}
        for side, basis in state["bases"].items():
            moments[side], bases[side], turns[side] = extend.toward_eigenbasis(moments[side], basis)
        mean = _rotate(state["mean"], turns.get("left"), turns.get("right"))
        return {"mean": mean, "moments": moments, "bases": bases}


def _rate(role: str, shape: tuple[int, ...], axes: extend.Axes) -> float:
    if role in RATES:
        return RATES[role]
    # All inputs of a layer with few outputs push those the same way. Full steps would make them so
    # noisy that the layer below learns to switch its units off. A 3 × 3 convolution is spared.
    inputs, outputs = (math.prod(shape[axis] for axis in side) for side in axes)
    return float(np.clip((9 * outputs / inputs) ** 2, 0.1, 1))


class RateByRole(extend.Rule):
    matrices: extend.Choices

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        layout = context.layout
        roles, axes = extend.roles(layout, self.matrices), extend.matrix_axes(layout, self.matrices)
        rates = map(_rate, roles, layout.shapes, axes)
        return [rate * x for rate, x in zip(rates, inputs, strict=True)], {}


@gradtx.recipe
def kl_shampoo(
    learning_rate: extend.Rate,
    b1: extend.Decay = 0.85,
    b2: extend.Decay = 0.9,
    eps: extend.NonNegative = 1e-8,
    *,
    weight_decay: extend.Rate = 1e-4,
    mask: extend.Mask = None,
    every: extend.Count = 15,
    matrices: extend.Choices = True,
) -> gradtx.Transformation:
    """KL-Shampoo: momentum whitened from both sides. The recommended method for training.

    Each side's moment averages the gradient's squares, whitened by the other side's. The step is
    the momentum over both moments to the power 0.7, at a root mean square of 0.2, so that rates are
    of AdamW's scale. Embeddings take four times the rate, and vectors take NAdam at half of it.
    A layer with over nine times as many inputs as outputs takes less, down to a tenth.
    State: one buffer, and two m × m and two n × n matrices for each m × n block.

    Args:
        b1: the decay of the momentum.
        b2: the decay of the moments.
        every: the most steps between two updates of the eigenbases. Early ones come sooner.
        matrices: as in `on_matrices`.

    >>> tx = gradtx.kl_shampoo(optax.cosine_decay_schedule(3e-3, 1000), weight_decay=0.1)
    """
    whiten = Whiten(every, matrices, extend.complement(b1), extend.complement(b2), eps)
    nadam = gradtx.scale_by_adam(b1, b2, eps, nesterov=True)
    return gradtx.chain(
        gradtx.on_matrices(whiten, nadam, matrices=matrices),
        RateByRole(matrices),
        gradtx.add_decayed_weights(weight_decay, mask),
        gradtx.scale_by_learning_rate(learning_rate),
    )
