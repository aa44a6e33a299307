"""What a run keeps track of, whichever method makes its steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.linalg import vectors as v
from gradtx.linalg.vectors import Vector
from gradtx.second_order.objective import Point
from gradtx.solvers.result import NOT_FINITE, RUNNING, SEARCH_FAILED, UNBOUNDED


class Run(NamedTuple):
    best: Point
    first_value: jax.Array
    extent: Vector  # The largest magnitude that each entry has had.
    undetermined: Vector  # 1 or 0.
    steps: jax.Array
    evaluations: jax.Array
    status: jax.Array
    values: jax.Array | None
    path: Vector | None
    envelope_sizes: Vector | None = None
    multipliers: Any = None
    magnification: Any = None  # Of the residuals, in `best` and `first_value`.

    def true_loss(self, value: jax.Array) -> jax.Array:
        factor = self.magnification
        return value if factor is None else value / factor / factor


def not_begun(x: Vector, status: jax.Array, steps: Any, max_steps: int, history: bool | str) -> Run:
    """A run before its first evaluation. `status` is RUNNING unless the input is bad."""
    unknown = jnp.full((), jnp.nan, v.dtype_of(x))

    def blank(x: jax.Array) -> jax.Array:
        return jnp.full((max_steps + 1, *x.shape), jnp.nan, x.dtype).at[0].set(x)

    return Run(
        best=Point(x, unknown, v.zeros_like(x)),
        first_value=unknown,
        extent=v.each(jnp.abs, x),
        undetermined=v.zeros_like(x),
        steps=jnp.int32(steps),
        evaluations=jnp.int32(0),
        status=jnp.int32(status),
        values=blank(unknown) if history else None,
        path=list(map(blank, x)) if history == "params" else None,
    )


def begun(run: Run, start: Point) -> Run:
    first = with_step(run._replace(best=start, first_value=start.value), start, 1, is_step=False)
    return first._replace(status=jnp.where(run.status == RUNNING, first.status, run.status))


def with_step(
    run: Run, point: Point, evaluations: Any, is_step: Any = True, show_best: bool = False
) -> Run:
    """Count a step to `point`, and end the run if that point is not finite or has run away."""
    improved, steps = point.finite & (point.value <= run.best.value), run.steps + is_step
    largest = jnp.finfo(point.value.dtype)
    ran_away = point.value < -largest.max * largest.eps
    ran_away |= improved & (v.peak(point.x) > largest.max**0.5)
    # A positive loss may well be bounded, however far its parameters run.
    ending = jnp.where(point.value < 0, UNBOUNDED, SEARCH_FAILED)
    best = v.select(improved, point, run.best)
    shown = best if show_best else point
    return run._replace(
        best=best,
        extent=v.each(lambda old, x: jnp.fmax(old, abs(x)), run.extent, point.x),
        steps=steps,
        evaluations=run.evaluations + jnp.int32(evaluations),
        status=jnp.where(ran_away, ending, jnp.where(point.finite, run.status, NOT_FINITE)),
        values=None if run.values is None else run.values.at[steps].set(run.true_loss(shown.value)),
        path=run.path
        and [rows.at[steps].set(x) for rows, x in zip(run.path, shown.x, strict=True)],
    )


def with_vectors(run: Run, convert: Any) -> Run:
    """The same run, with each vector in another form."""
    best = run.best._replace(x=convert(run.best.x), gradient=convert(run.best.gradient))
    extent, undetermined = convert(run.extent), convert(run.undetermined)
    path = run.path and jax.vmap(convert)(run.path)
    return run._replace(best=best, extent=extent, undetermined=undetermined, path=path)
