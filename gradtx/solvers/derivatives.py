"""Makes a loss differentiable in reverse mode, and finite where a power meets zero."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from gradtx.settings import Leaves, Tree
from gradtx.staging.jaxprs import equations

_SINGULAR_AT_ZERO = {"pow": 0, "sqrt": 0, "log": 0, "div": 1}  # Which operand.
_SINGULAR_AT_INFINITY = {"mul", "integer_pow", "square", *_SINGULAR_AT_ZERO}


def with_derivatives(fn: Callable[[Leaves], Tree]) -> Callable[[Leaves], Tree]:
    """The same function, with derivatives that a solver can use."""

    def mended(leaves: Leaves) -> Tree:
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(leaves)
        count, arrays = len(jaxpr.consts), [*jaxpr.consts, *leaves]
        run = lambda *arrays: _Guard().run(jaxpr, arrays[:count], arrays[count:])
        has_loop = any(equation.primitive.name == "while" for equation in equations(jaxpr))
        if has_loop and not _has_reverse_mode(lambda x: run(*jaxpr.consts, *x), leaves):
            run = _by_forward_mode(run)
        return jax.tree.structure(shapes).unflatten(run(*arrays))  # type: ignore[attr-defined]

    return mended


def _has_reverse_mode(fn: Callable, leaves: Leaves) -> bool:
    def pull_back(leaves: Leaves) -> Any:
        outputs, pull = jax.vjp(fn, leaves)
        return pull(outputs)

    try:
        jax.eval_shape(pull_back, leaves)
    except Exception:  # Each library has an error of its own for this.
        return False
    return True


def _by_forward_mode(fn: Callable[..., Any]) -> Callable[..., Any]:
    """With a whole Jacobian from forward mode as its derivative, which can be transposed."""
    wrapped = jax.custom_jvp(fn)

    def tangent(arrays: Sequence, tangents: Sequence) -> tuple:
        moving = tuple(i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero))
        jacobians = _by_forward_mode(jax.jacfwd(fn, moving))(*arrays)
        times = lambda jacobian, i: jnp.tensordot(jacobian, tangents[i], tangents[i].ndim)
        outputs = wrapped(*arrays)
        return outputs, jax.tree.map(
            lambda _, parts: sum(map(times, parts, moving)), outputs, jacobians
        )

    wrapped.defjvp(tangent, symbolic_zeros=True)
    return wrapped


class _Guard:
    """Runs a jaxpr with no derivative through an entry where that would be infinite.

    `(t / tau) ** beta` at `t = 0` does not depend on the parameters, but the chain rule gives
    `0 * inf`. Where the infinite slope is real, the test of convergence still sees the values.
    """

    def __init__(self) -> None:
        self._may_be_infinite: dict[int, Any] = {}  # By identity.

    def run(self, jaxpr: Jaxpr, constants: Sequence, inputs: Sequence) -> list:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: JaxprEqn, operands: list) -> list:
        primitive = equation.primitive
        if primitive.name == "jit" and any(map(_is_risky, equations(equation.params["jaxpr"]))):
            return self.run(equation.params["jaxpr"], equation.params["jaxpr"].consts, operands)
        is_risky = _is_risky(equation)
        inherits = any(id(operand) in self._may_be_infinite for operand in operands)
        is_exposed = is_risky or (inherits and primitive.name in _SINGULAR_AT_INFINITY)
        singular: Any = _singular(equation, operands, is_risky) if is_exposed else None
        held = lambda x: jnp.where(singular, jax.lax.stop_gradient(x), x) if _is_real(x) else x
        operands = operands if singular is None else list(map(held, operands))
        with equation.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        if not primitive.multiple_results:
            results = [results if singular is None else held(results)]
        if is_risky or inherits:
            self._may_be_infinite |= {id(result): result for result in results}
        return results


def _singular(equation: JaxprEqn, operands: list, is_risky: bool) -> Any:
    output: Any = equation.outvars[0].aval
    if not _is_real(output):
        return None
    singular = operands[_SINGULAR_AT_ZERO[equation.primitive.name]] == 0 if is_risky else False
    for operand in filter(_is_real, operands):
        singular |= jnp.isinf(operand)
    return jnp.broadcast_to(singular, output.shape)


def _is_real(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.floating)


def _is_risky(equation: JaxprEqn) -> bool:
    name, last = equation.primitive.name, equation.invars[-1:]
    if name == "pow" and isinstance(last[0], Literal):
        return bool(jnp.ndim(last[0].val) or (last[0].val < 2 and last[0].val != 1))
    # A scalar divisor is a count or a unit, not a datum that may be zero.
    return name in _SINGULAR_AT_ZERO and (name != "div" or bool(last[0].aval.shape))  # type: ignore[attr-defined]
