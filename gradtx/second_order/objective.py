"""The loss as a second-order rule sees it, and the record of the last point that it evaluated."""

import inspect
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.core.algebra import Stage
from gradtx.core.leaves import Layout, Leaves, cast, fresh, is_narrow
from gradtx.core.numerics import all_finite, positions, scramble
from gradtx.core.rounding import round_to
from gradtx.core.rule import Buffers, Rule, Step
from gradtx.core.settings import Tree
from gradtx.core.transformation import recipe, rule_of
from gradtx.curvature.operator import Loss, equations, hessian_product_or_estimate, scalar_loss
from gradtx.first_order.scaling import WeightDecay
from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Product, Space, Vector


class Point(NamedTuple):
    x: Vector
    value: jax.Array
    gradient: Vector

    @property
    def finite(self) -> jax.Array:
        return jnp.isfinite(self.value) & all_finite(self.gradient)


class Problem(NamedTuple):
    """What a driver tells its method, as the attribute `problem` of `value_fn`."""

    args: tuple = ()
    bounds: tuple[Vector, Vector] | None = None
    loss_alone: bool = False  # The driver will finish on the loss, and knows of no penalty.


def problem_of(step: Step) -> Problem:
    return getattr(step.extras.get("value_fn"), "problem", Problem())


class Objective:
    """A loss on real vectors, with its bounds if it has any."""

    def __init__(self, space: Space, fun: Callable[[Tree], Any], problem: Problem) -> None:
        self.space, self.fun, self.args, self.bounds = space, fun, problem.args, problem.bounds
        self.dtype = v.dtype_of(space.point)
        self._loss: Loss = jax.jit(lambda x: scalar_loss(fun(space.params(x))))
        self.eps = v.epsilon(*space.point, jax.eval_shape(self._loss, space.point))
        self._value_and_grad = jax.jit(jax.value_and_grad(self.loss))

    def loss(self, x: Vector) -> jax.Array:
        return cast(self._loss(x), self.dtype)

    def at(self, x: Vector) -> Point:
        return Point(x, *self._value_and_grad(x))

    def hessian(self, x: Vector) -> Product:
        return hessian_product_or_estimate(self.loss, x, self.project)

    def resolution(self, value: jax.Array) -> jax.Array:
        """The smallest change that the loss can show, were it computed without error."""
        return self.eps * abs(value) + jnp.finfo(self.dtype).tiny

    def project(self, x: Vector) -> Vector:
        # `jnp.clip` would halve the derivative on a bound.
        clip = lambda a, lower, upper: jnp.where(a < lower, lower, jnp.where(a > upper, upper, a))
        return v.each(clip, x, *self.bounds) if self.bounds else x

    def move(self, x: Vector, step: Vector) -> Vector:
        """Where the parameters land after `step`: rounded as when applied, and in bounds."""
        landed = v.each(lambda a, b: a + (a + b - a), x, step)
        leaves = self.space.layout.trainable
        if any(map(is_narrow, leaves)):
            pairs = zip(self.space.join(landed), leaves, strict=True)
            landed = self.space.split(
                [round_to(a, b.dtype) if is_narrow(b) else a for a, b in pairs]
            )
        return self.project(landed)

    def free_entries(self, point: Point) -> Vector | None:
        """The 0/1 mask of entries that no bound holds against the gradient, if there are bounds."""
        return self.bounds and unblocked(point.x, v.scaled(-1, point.gradient), self.bounds)

    def projected_gradient(self, point: Point) -> Vector:
        return v.masked(point.gradient, self.free_entries(point))


def unblocked(x: Vector, direction: Vector, bounds: tuple[Vector, Vector]) -> Vector:
    """1 at each entry, or 0 where a bound stops any move along `direction`."""

    def free(a: jax.Array, d: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
        return ~((a <= lower) & (d < 0) | (a >= upper) & (d > 0) | (lower == upper))

    return v.each(free, x, direction, *bounds)


def objective_of(step: Step, purpose: str) -> Objective:
    """The loss behind an update, from Optax's keyword arguments."""
    step.params(purpose)
    extras, value_fn = step.extras, step.extras.get("value_fn")
    if value_fn is None:
        raise ValueError(
            f"{purpose} needs the loss: call update(grads, state, params, value_fn=loss), "
            "or build the optimizer as gradtx.with_loss(tx, loss)"
        )
    if "MaskedNode" in str(step.layout.treedef):
        raise ValueError(
            f"{purpose} cannot run inside optax.partition or optax.masked, which hide parameters "
            "that the loss needs: pass only the parameters to train, and let the loss close over "
            "the others"
        )
    names = list(inspect.signature(value_fn).parameters)[1:]
    kwargs = {name: extras[name] for name in names if name in extras}
    problem = getattr(value_fn, "problem", Problem(tuple(kwargs.values())))
    return Objective(Space(step.layout), lambda p: value_fn(p, **kwargs), problem)


def _current_point(objective: Objective, extras: dict) -> Point:
    x = objective.space.point
    if extras.get("value") is None or extras.get("grad") is None:
        return objective.at(x)
    gradient = objective.space.vector(extras["grad"], "grad")
    return Point(x, cast(extras["value"], objective.dtype).reshape(()), gradient)


def fresh_vector(layout: Layout) -> Vector:
    # A plain list, so that Flax attaches none of a parameter's metadata to it.
    return [fresh(x) for x in Space(layout).point]


class Search(Rule):
    """A rule that evaluates the loss to choose its step, and records where it ended."""

    def init(self, layout: Layout) -> Buffers:
        yield (
            "search",
            {
                "point": fresh_vector(layout),
                "value": jnp.full((), jnp.inf, v.dtype_of(Space(layout).point)),
                "gradient": fresh_vector(layout),
                "objective": jnp.zeros((), jnp.uint32),
                "evaluations": jnp.zeros((), jnp.int32),
                "failures": jnp.zeros((), jnp.int32),
            },
        )

    def search(
        self, updates: Leaves, step: Step, objective: Objective, start: Point, hopeless: jax.Array
    ) -> tuple[Point, jax.Array]:
        """A point that is no worse than `start`, and how many evaluations it took."""
        raise NotImplementedError

    def update(self, updates: Leaves, step: Step) -> Leaves:
        objective = objective_of(step, "a line search or trust region")
        if any(isinstance(rule, WeightDecay) for stage in step.earlier for rule in stage.walk()):
            raise ValueError(
                "a search follows the loss alone, and would undo the weight decay before it: "
                "add the penalty to the loss"
            )
        start = _current_point(objective, step.extras)
        key = step.claim("search")
        record = step.state[key]
        identity = jnp.uint32(0)
        if not hasattr(step.extras["value_fn"], "problem"):  # A driver's loss never changes.
            identity = _fingerprint(objective.fun, objective.space.params(start.x))
        unchanged = v.equal(record["point"], start.x) & (record["objective"] == identity)
        unchanged &= record["value"] == start.value
        # One failure resets the method. After a second, there is nothing new to try from here.
        failures = jnp.where(unchanged, record["failures"], 0)
        hopeless = (failures >= 2) | ~start.finite
        end, evaluations = self.search(updates, step, objective, start, hopeless)
        stayed = v.equal(end.x, start.x)
        step.state[key] = {
            "point": end.x,
            # The caller may round the same point's loss differently, and will ask with its own.
            "value": jnp.where(stayed, start.value, end.value),
            "gradient": end.gradient,
            "objective": identity,
            "evaluations": evaluations,
            "failures": jnp.where(stayed, jnp.clip(failures + 1, 0, 2), 0),
        }
        visible = start.finite & all_finite(updates)
        change = v.each(lambda a, b: jnp.where(visible, a - b, jnp.nan), end.x, start.x)
        return objective.space.join(change)

    @property
    def needs_fixed_loss(self) -> bool:
        return True

    @property
    def makes_step(self) -> bool:
        return True

    @property
    def uses_extras(self) -> bool:
        return True


def _fingerprint(fun: Callable, params: Tree) -> jax.Array:
    """A checksum of a loss: of its operations and of the data that it closes over."""
    traced = jax.make_jaxpr(lambda x: fun(Layout(params).restore(x)))(Layout(params).arrays)
    text = "".join(
        f"{eqn.primitive}{[getattr(x, 'val', '') for x in eqn.invars]}" for eqn in equations(traced)
    )
    total = jnp.uint32(zlib.crc32(text.encode()))
    for data in traced.consts:
        if jnp.issubdtype(data.dtype, jax.dtypes.prng_key):
            data = jax.random.key_data(data)
        for part in v.split_complex([jnp.asarray(data)]):
            if part.dtype.itemsize < 4:
                part = part.astype(jnp.float32)
            bits = jax.lax.bitcast_convert_type(part, jnp.uint32)
            total = scramble(bits, positions(bits.shape) + total).sum(dtype=jnp.uint32)
    return total


def recorded(state: Tree) -> dict | None:
    """The record of the search in a gradtx state, if it has one."""
    return state.get("search") if isinstance(state, dict) else None


def give_up(record: dict, condition: jax.Array) -> dict:
    """A record that makes the next search from its point cost nothing."""
    return record | {"failures": jnp.where(condition, 2, record["failures"])}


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
        space, record = Space(Layout(params)), recorded(state)
        objective = Objective(space, lambda p: fun(p, *args, **kwargs), Problem())
        if record is None:
            point = objective.at(space.point)
        else:
            same_loss = record["objective"] == _fingerprint(objective.fun, params)
            point = recall_or_evaluate(objective, space.point, record, same_loss)[0]
        return point.value, space.tree(point.gradient)

    return value_and_grad


def recall_or_evaluate(
    objective: Objective, x: Vector, record: dict, same_loss: Any = True
) -> tuple[Point, jax.Array]:
    """The loss at `x`, and whether the record had it."""
    known = same_loss & v.equal(record["point"], x) & jnp.isfinite(record["value"])
    point = Point(x, record["value"], record["gradient"])
    return v.when(~known, lambda: objective.at(x), point), known


class WithLoss(Rule):
    inner: Rule
    loss: Callable

    def parts(self) -> Iterable[Rule]:
        return [self.inner]

    def update(self, updates: Leaves, step: Step) -> Leaves:
        outer, step.extras = step.extras, {"value_fn": self.loss} | step.extras
        updates = self.inner.update(updates, step)
        step.extras = outer
        return updates


@recipe
def with_loss(tx: Stage, loss: Callable) -> Rule:
    """Give `tx` a fixed `value_fn`, for a host that passes no keyword arguments, as Linen does.

    >>> tx = gradtx.with_loss(gradtx.bfgs(), lambda params: (params**2).sum())
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function of the parameters, not {loss!r}")
    return WithLoss(rule_of(tx), loss)
