"""Shampoo's preconditioner: inverse roots of the Kronecker factors."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import is_narrow
from gradtx.arrays.numerics import nonzero
from gradtx.arrays.placement import with_auto_axes
from gradtx.core.algebra import identity
from gradtx.core.rule import Buffers, Context, Kind, Rule
from gradtx.core.transformation import Stage, recipe, rule_of
from gradtx.first_order.scaling import CANCELS_RATE
from gradtx.linalg.vectors import matmul
from gradtx.matrix.blocks import if_due
from gradtx.matrix.factors import Factored, map_by_size, observe
from gradtx.matrix.products import adjoint, if_finite, transform
from gradtx.matrix.views import Choices
from gradtx.settings import Count, Decay, Leaves, NonNegative, Scalar, Setting, complement

_LEAP = 1e3


def _damped_eigh(matrix: jax.Array, eps: Scalar) -> tuple[jax.Array, jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    top = nonzero(values[:, None, -1:])
    return jnp.maximum(values[:, None, :], 0) + eps * top, vectors, top


@jax.custom_jvp
def _power(matrix: jax.Array, eps: Scalar, power: jax.Array) -> jax.Array:
    """A power of each matrix, after `eps` times its largest eigenvalue is added to them all."""
    values, vectors, _ = _damped_eigh(matrix, eps)
    return matmul(vectors * values**power, adjoint(vectors))


@_power.defjvp
def _power_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """By divided differences, which stay finite at repeated eigenvalues, unlike `eigh`'s own."""
    matrix, eps, power = primals
    values, vectors, top = _damped_eigh(matrix, eps)
    change = transform(tangents[0], {"left": vectors, "right": vectors})
    shift = eps * change[:, -1:, -1:].real + tangents[1] * top
    change += shift * jnp.eye(matrix.shape[-1], dtype=values.dtype)
    gap = jnp.log(values.mT / values)
    slopes = jnp.where(gap == 0, power, jnp.expm1(power * gap) / jnp.expm1(nonzero(gap)))
    back = dict.fromkeys(("left", "right"), adjoint(vectors))
    result = matmul(vectors * values**power, adjoint(vectors))
    return result, transform(values ** (power - 1) * slopes * change, back)


class InverseRoots(Factored):
    numerator: Rule
    weight: Setting
    eps: Scalar

    name, derived = "inverse_roots", "roots"
    takes: ClassVar[Kind] = "direction"
    misplaced = CANCELS_RATE

    @staticmethod
    def _refresh(state: tuple[dict, Scalar]) -> tuple[dict, Scalar]:
        factors, eps = state

        def root(moment: jax.Array, old: jax.Array, unit: jax.Array, power: jax.Array) -> tuple:
            new = _power(moment, eps, power) * nonzero(unit) ** (2 * power)
            return (if_finite(new.astype(old.dtype), old),)

        moments, old = ({k: x[part] for k, x in factors.items()} for part in ("moments", "roots"))
        units = {k: dict.fromkeys(sides, factors[k]["unit"]) for k, sides in old.items()}
        powers = {
            k: {side: jnp.full_like(unit, -0.5 / len(sides)) for side, unit in sides.items()}
            for k, sides in units.items()
        }
        found = map_by_size(root, moments, old, units, powers)
        return {
            name: x | {"roots": {side: new for side, (new,) in found[name].items()}}
            for name, x in factors.items()
        }, eps

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        groups, factors = self.factors(inputs, buffers, context.layout)
        due, wait = self.clock(buffers, context)
        is_rounded = any(map(is_narrow, jax.tree.leaves(buffers[self.name])))

        def precondition(numerators: Leaves, gradients: Leaves, old: dict, due: jax.Array) -> tuple:
            factors = {
                k: observe(old[k], g.gather(gradients), self.weight) for k, g in groups.items()
            }
            # Eigenvalues below the rounding of the stored averages are noise.
            eps = jnp.maximum(self.eps, 2.0**-8 if is_rounded else 0.0)
            # Roots from before a leap in the gradient's size say nothing, and could overflow it.
            leaps = [(factors[k]["unit"] > _LEAP * old[k]["unit"]).any() for k in groups]
            factors = if_due(self._refresh, jnp.stack([due, *leaps]).any(), (factors, eps))[0]
            for name, group in groups.items():
                group.scatter(
                    transform(group.gather(numerators), factors[name]["roots"]), numerators
                )
            return numerators, gradients, factors, due

        numerator = buffers["numerator"].run(inputs, context)
        outputs, _, factors, _ = with_auto_axes(
            precondition, list(numerator.outputs), inputs, factors, due
        )
        factors = self.stored(factors, groups, buffers, context.layout)
        return outputs, {self.name: factors, "refresh_in": wait, "numerator": numerator}


@recipe
def scale_by_inverse_roots(
    decay: Decay = 0.95,
    eps: NonNegative = 1e-6,
    *,
    every: Count = 40,
    numerator: Stage | None = None,
    matrices: Choices = True,
) -> Rule:
    """`L**(-1/4) @ numerator @ R**(-1/4)`, with `L` and `R` the averages of `G Gᵀ` and `Gᵀ G`.

    A matrix with one factor uses the power -1/2, and other leaves pass unchanged. `eps` times the
    largest eigenvalue is added to each. The rest is as in `in_eigenbasis` and `scale_by_rms`.

    >>> tx = gradtx.graft(gradtx.scale_by_rms(), gradtx.scale_by_inverse_roots())
    """
    numerator_rule = rule_of(identity() if numerator is None else numerator)
    return InverseRoots(every, matrices, numerator_rule, complement(decay), eps)
