"""Equalities and inequalities, and the term that an augmented Lagrangian adds for them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.data import as_arrays
from gradtx.linalg import vectors as v
from gradtx.settings import Scalar, Tree

type Constraints = Constraint | Sequence[Constraint]


class Constraint(NamedTuple):
    fn: Callable
    is_equality: bool

    def __repr__(self) -> str:
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return f"{'equal_zero' if self.is_equality else 'non_negative'}({name})"


class Values(NamedTuple):
    """Every entry of some constraints at one point."""

    entries: jax.Array
    is_equality: jax.Array

    def violations(self, multipliers: Scalar = 0.0, penalties: Scalar = 1.0) -> jax.Array:
        """Zero where a constraint holds, and has no multiplier unless it is active."""
        is_active = self.is_equality | ~(self.entries > multipliers / penalties)
        return jnp.where(is_active, self.entries, multipliers / penalties)

    def augmentation(self, multipliers: jax.Array, penalties: Scalar) -> jax.Array:
        """Powell, Hestenes and Rockafellar's term."""
        violations = self.violations(multipliers, penalties)
        return (violations * (penalties * violations / 2 - multipliers)).sum()

    def next_multipliers(self, multipliers: jax.Array, penalties: Scalar) -> jax.Array:
        estimates = multipliers - penalties * self.entries
        return jnp.where(self.is_equality, estimates, jnp.maximum(estimates, 0))


def equal_zero(fn: Callable) -> Constraint:
    """The constraint `fn(params, *args) == 0`, on each entry of an array or a tree of them.

    >>> on_circle = gradtx.equal_zero(lambda p: p @ p - 2)
    >>> result = gradtx.minimize(jnp.sum, [1, 0], constraints=[on_circle])
    >>> print(result.params.round(4), f"{result.multipliers[0]:.3f}")
    [-1. -1.] -0.500
    """
    return _constraint(fn, True)


def non_negative(fn: Callable) -> Constraint:
    """The constraint `fn(params, *args) >= 0`, on each entry of an array or a tree of them.

    >>> at_least_two = gradtx.non_negative(lambda x: x - 2)
    >>> print(f"{gradtx.minimize(jnp.square, 0, constraints=[at_least_two]).params:.4f}")
    2.0000
    """
    return _constraint(fn, False)


def _constraint(fn: Callable, is_equality: bool) -> Constraint:
    if not callable(fn):
        raise TypeError(f"a constraint needs a function of the parameters, not {fn!r}")
    return Constraint(fn, is_equality)


def as_constraints(constraints: Any) -> tuple[Constraint, ...]:
    is_many = type(constraints) in (list, tuple)
    listed = tuple(constraints) if is_many else () if constraints is None else (constraints,)
    for constraint in listed:
        if not isinstance(constraint, Constraint):
            raise TypeError(
                "each constraint must be gradtx.equal_zero(fn) or gradtx.non_negative(fn), "
                f"not {constraint!r}"
            )
    return listed


def outputs_of(constraints: Sequence[Constraint], params: Tree, *args: Any) -> list[Tree]:
    """What each function returns, as arrays. A list of numbers becomes one."""
    is_number = lambda x: not isinstance(x, dict | list | tuple) and jnp.ndim(x) == 0
    is_row = lambda node: type(node) is list and all(map(is_number, node))
    try:
        outputs = [as_arrays(constraint.fn(params, *args)) for constraint in constraints]
    except TypeError as error:
        error.add_note("Each constraint is called as the loss is, with all of `args`.")
        raise
    outputs = [jax.tree.map(jnp.asarray, output, is_leaf=is_row) for output in outputs]
    for index, output in enumerate(outputs):
        leaves = jax.tree.leaves(output)
        if not leaves or any(x.dtype.kind in "bc" for x in leaves):
            raise TypeError(
                f"constraints[{index}] must return real numbers, such as `a - b` for `a >= b`, "
                f"not {jax.tree.map(lambda x: jax.typeof(x).str_short(), output)}"
            )
    return outputs


def values_of(constraints: Sequence[Constraint], outputs: list[Tree]) -> Values:
    parts = [v.ravel(v.outputs_as_vector(output)) for output in outputs]
    kinds = [constraint.is_equality for constraint in constraints]
    return Values(v.ravel(parts), jnp.asarray(np.repeat(kinds, list(map(len, parts)))))
