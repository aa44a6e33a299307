"""What all searches share, and their record of the last point that they evaluated."""

import re
import zlib
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast
from gradtx.arrays.numerics import all_finite, hash_bits, positions
from gradtx.core.leaves import Layout
from gradtx.core.rule import Buffers, Context, Declared, Kind, Rule
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Space, Vector
from gradtx.second_order.memory import Memory, as_lists, zero_vector
from gradtx.second_order.objective import Objective, Point, Problem, objective_of
from gradtx.settings import Leaves, Tree
from gradtx.staging.compiling import call_compiled
from gradtx.staging.tracing import Traced, trace

IGNORES_INPUT = (
    "it takes its gradient from the loss, and would ignore the stages before it. "
    "Put them after it. For weight decay, add the penalty to the loss"
)


class Search(Rule):
    """A rule that evaluates the loss to choose its step, and records where it ended."""

    gives: ClassVar[Kind] = "step"
    keywords = "value_fn", "value", "grad"
    needs_fixed_loss = True

    def buffers(self, layout: Layout) -> Declared:
        def start(_: Any) -> dict:
            return {
                "point": zero_vector(layout),
                "value": jnp.full((), jnp.inf, layout.dtype),
                "gradient": zero_vector(layout),
                "objective": jnp.zeros((), jnp.uint32),
                "evaluations": jnp.zeros((), jnp.int32),
                "failures": jnp.zeros((), jnp.int32),
            }

        return {"search": Memory(start)}

    def search(
        self,
        inputs: Leaves,
        buffers: Buffers,
        context: Context,
        objective: Objective,
        start: Point,
        skip: jax.Array,
    ) -> tuple[Point, jax.Array, Buffers]:
        """A point that is no worse than `start`, the evaluations it took, and the new buffers."""
        raise NotImplementedError

    def update(self, inputs: Leaves, buffers: Buffers, context: Context) -> tuple[Leaves, Buffers]:
        objective = objective_of(context, "a line search or trust region")
        if any(rule.adds_penalty for part in context.earlier for rule in part.rule.walk()):
            raise ValueError(
                "a search follows the loss alone, and would undo the weight decay before it: "
                "add the penalty to the loss"
            )
        start, record = _current_point(objective, context.extras), buffers["search"]
        # A driver's loss never changes, and is not traced here.
        checksum = _checksum(objective.fun) if isinstance(objective.fun, Traced) else jnp.uint32(0)
        unchanged = v.equal(record["point"], start.x) & (record["objective"] == checksum)
        unchanged &= record["value"] == start.value
        # One failure resets the method. After a second, there is nothing new to try from here.
        failures = jnp.where(unchanged, record["failures"], 0)
        skip = (failures >= 2) | ~start.finite
        end, evaluations, changed = self.search(inputs, buffers, context, objective, start, skip)
        stayed = v.equal(end.x, start.x)
        record = {
            "point": end.x,
            # The caller may round the same point's loss differently, and will ask with its own.
            "value": jnp.where(stayed, start.value, end.value),
            "gradient": end.gradient,
            "objective": checksum,
            "evaluations": evaluations,
            "failures": jnp.where(stayed, jnp.clip(failures + 1, 0, 2), 0),
        }
        visible = start.finite & all_finite(inputs)
        change = v.each(lambda a, b: jnp.where(visible, a - b, jnp.nan), end.x, start.x)
        return objective.space.join(change), changed | {"search": record}


def _current_point(objective: Objective, extras: Any) -> Point:
    x = objective.space.point
    if extras.get("value") is None or extras.get("grad") is None:
        return objective.at(x)
    gradient = objective.space.vector(extras["grad"], "grad")
    return Point(x, cast(extras["value"], objective.dtype).reshape(()), gradient)


def _checksum(loss: Traced) -> jax.Array:
    """Of a loss's program and data. It is the same in another process."""
    text = re.sub(r"0x\w+", "", repr(loss.program.key))
    total = jnp.uint32(zlib.crc32(text.encode()))
    is_scalar = lambda x: jnp.ndim(x) == 0 and jnp.result_type(x) == jnp.result_type(float)
    scalars = jnp.array(list(filter(is_scalar, loss.data)))
    for data in scalars, *(x for x in loss.data if not is_scalar(x)):
        if jnp.issubdtype(data.dtype, jax.dtypes.prng_key):
            data = jax.random.key_data(data)
        for part in v.split_complex([jnp.asarray(data)] if data.size else []):
            if part.dtype.itemsize < 4:
                part = part.astype(jnp.float32)
            bits = jax.lax.bitcast_convert_type(part, jnp.uint32)
            total = hash_bits(bits, positions(bits.shape) + total).sum(dtype=jnp.uint32)
    return total


def has_search(state: Tree) -> bool:
    return isinstance(state, dict) and "search" in state


def recorded(state: Tree, layout: Layout) -> dict | None:
    """The record of the search in a gradtx state, if it has one of all these leaves."""
    return (
        as_lists(Memory().upgraded(state["search"], layout), layout) if has_search(state) else None
    )


def with_record(state: dict, **entries: jax.Array) -> dict:
    return state | {"search": state["search"] | entries}


def mark_failed(state: dict, condition: jax.Array) -> dict:
    """A state that makes the next search from its point cost nothing."""
    return with_record(state, failures=jnp.where(condition, 2, state["search"]["failures"]))


def value_and_grad_from_state(fun: Callable) -> Callable:
    """Like `jax.value_and_grad(fun)`, but reuses the search's last evaluation, kept in `state`.

    The record is used only at the very point, and for the very loss and data, that it was computed
    for. A complex gradient comes conjugated, ready for `update`.

    >>> loss, tx, params = lambda p: (p**4).sum(), gradtx.lbfgs(), jnp.array([1.0, 2.0])
    >>> state = tx.init(params)
    >>> value, grad = gradtx.value_and_grad_from_state(loss)(params, state=state)
    >>> updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
    """

    def value_and_grad(params: Tree, *args: Any, state: Tree, **kwargs: Any) -> tuple[Any, Tree]:
        layout = Layout(params)
        loss = trace(lambda leaves: fun(layout.restore(leaves), *args, **kwargs), layout.types)
        value, gradient = call_compiled(
            _value_and_grad, loss, (layout.arrays, recorded(state, layout))
        )
        return value, layout.place(gradient)

    return value_and_grad


def _value_and_grad(loss: Callable, data: tuple[Leaves, dict | None]) -> tuple[jax.Array, Leaves]:
    space, record = Space(Layout(data[0])), data[1]
    objective = Objective(space, loss, Problem())
    # What a host callback computes can change without a trace of it.
    if record is None or not isinstance(loss, Traced) or "callback" in repr(loss.program.key):
        point = objective.at(space.point)
    else:
        same_loss = record["objective"] == _checksum(loss)
        point = recall_or_evaluate(objective, space.point, record, same_loss)[0]
    return point.value, space.join(point.gradient)


def recall_or_evaluate(
    objective: Objective, x: Vector, record: dict, same_loss: Any = True
) -> tuple[Point, jax.Array]:
    """The loss at `x`, and whether the record had it."""
    known = same_loss & v.equal(record["point"], x) & jnp.isfinite(record["value"])
    point = Point(x, record["value"], record["gradient"])
    return v.when(~known, lambda: objective.at(x), point), known
