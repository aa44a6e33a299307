"""Questions about a traced function."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params


def footprint(jaxpr: Jaxpr) -> int:
    """The bytes of all intermediate values together, which is more than a run holds at once."""
    types: list[Any] = [var.aval for equation in equations(jaxpr) for var in equation.outvars]
    return sum(x.size * x.dtype.itemsize for x in types if hasattr(x, "dtype"))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every operation of a traced function, those in its loops and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def depends_on_input(fn: Callable, *examples: Any) -> list[bool]:
    """For each array that `fn` returns, whether any of its arguments may bear on it."""
    jaxpr = jax.make_jaxpr(fn)(*examples)
    reached = set(jaxpr.invars)
    is_reached = lambda atom: not isinstance(atom, Literal) and atom in reached
    for equation in jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    return list(map(is_reached, jaxpr.outvars))
