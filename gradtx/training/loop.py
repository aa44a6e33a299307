"""The compiled training loop behind `fit` and `sweep`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradtx.core.algebra import in_sequence
from gradtx.core.data import count_examples, mean_over_batches, take_rows
from gradtx.core.leaves import Layout, apply_updates, cast, is_none, strong, widen
from gradtx.core.numerics import scramble
from gradtx.core.runner import Runner
from gradtx.core.settings import Tree
from gradtx.core.transformation import Transformation, rule_of
from gradtx.curvature.operator import scalar_loss
from gradtx.first_order.guards import OnlyIf
from gradtx.linalg import vectors as v
from gradtx.second_order.objective import Objective, Problem, recall_or_evaluate, recorded
from gradtx.training.shuffle import shuffled

EXPLOSION, EXPLODED_STEPS, EVALUATION_BATCH = 1e4, 5, 1024


class Position(NamedTuple):
    """All that a run needs in order to go on."""

    params: Tree  # The trainable leaves, and `None` at the others.
    opt_state: Tree
    model_state: Tree
    seed: jax.Array
    steps: jax.Array
    skipped: jax.Array
    ceiling: jax.Array  # A loss above this has exploded. Infinite until the first finite loss.
    exploded: jax.Array  # How many steps in a row.
    nonfinite: jax.Array  # Likewise.
    diverged: jax.Array


class Log(NamedTuple):
    """One row for each step. `held_out` is NaN where it was not evaluated."""

    loss: jax.Array
    held_out: jax.Array
    params: Tree


class Pace(NamedTuple):
    batch_size: int | None  # `None` for all the data at once.
    evaluate_every: int | None
    patience: int  # How many non-finite steps in a row mean that the data are not to blame.
    log_rows: int
    log_params: bool


def split(params: Tree) -> tuple[Tree, Tree]:
    """The trainable leaves as strongly typed arrays, and the others."""
    layout = Layout(params)
    return layout.mirror(strong), layout.place([None] * len(layout.active), layout.leaves)


def merge(trained: Tree, others: Tree) -> Tree:
    return jax.tree.map(lambda a, b: b if a is None else a, trained, others, is_leaf=is_none)


def begin(tx: Any, trained: Tree, model_state: Tree, seed: Any) -> Position:
    opt_state, model_state = jax.tree.map(strong, (tx.init(trained), model_state))
    zero, ceiling, no = jnp.int32(0), jnp.float32(jnp.inf), jnp.array(False)
    return Position(
        trained, opt_state, model_state, jnp.uint32(seed), zero, zero, ceiling, zero, zero, no
    )


def wants(loss: Callable, *names: str) -> str | None:
    return next((name for name in names if name in inspect.signature(loss).parameters), None)


def check_noise(tx: Any, state: Tree, loss: Callable, minibatches: bool) -> None:
    """Refuse a second-order method on a loss that changes from step to step."""
    if not minibatches and not wants(loss, "key", "rng"):
        return
    optax_state = str(jax.tree.structure(state))
    if rule_of(tx).needs_fixed_loss or "LBFGS" in optax_state or "ZoomLinesearch" in optax_state:
        cause = "minibatches" if minibatches else "a random key"
        raise ValueError(
            "a second-order method reads curvature from how the loss and its gradient change, "
            f"and with {cause} most of that change is noise: train on the full batch with a "
            "deterministic loss, or use gradtx.soap, which is made for noise"
        )


class Trainer:
    def __init__(
        self, loss: Callable, tx: Any, pace: Pace, others: Tree, vectorized: bool = False
    ) -> None:
        self.loss, self.pace, self.others, self.vectorized = loss, pace, others, vectorized
        self.tx = (
            optax.with_extra_args_support(tx)
            if isinstance(tx, optax.GradientTransformation)
            else tx
        )

    def _call(
        self, at: Position, params: Tree, batch: tuple, train: bool
    ) -> tuple[jax.Array, Tree]:
        keywords: dict[str, Any] = {}
        if name := wants(self.loss, "key", "rng"):
            keywords[name] = jax.random.fold_in(
                jax.random.key(at.seed), at.steps + 1 if train else 0
            )
        if wants(self.loss, "train"):
            keywords["train"] = train
        if at.model_state is not None:
            keywords["state"] = at.model_state
        out = self.loss(merge(params, self.others), *batch, **keywords)
        if at.model_state is None:
            out = out, None
        if not isinstance(out, tuple) or len(out) != 2:
            raise TypeError("with model_state, the loss must return a pair (loss, new state)")
        return widen(scalar_loss(out[0])), out[1]

    def evaluate(self, at: Position, data: tuple) -> jax.Array:
        size = self.pace.batch_size and max(self.pace.batch_size, EVALUATION_BATCH)
        if size:  # Equal batches share one compilation.
            count = count_examples(data)
            size = next((n for n in range(size, size // 2, -1) if count % n == 0), size)
        return mean_over_batches(
            lambda batch: self._call(at, at.params, batch, False)[0], data, size
        )

    def step(self, at: Position, batch: tuple) -> tuple[Position, jax.Array]:
        call = lambda params: self._call(at, params, batch, True)
        value_fn: Any = lambda params: call(params)[0]
        value_fn.problem = Problem(batch)
        record = recorded(at.opt_state)
        if record and at.model_state is None:
            # The search has been here, unless this call of `fit` brought other data.
            space = v.Space(Layout(at.params))
            objective = Objective(space, value_fn, Problem())
            point = recall_or_evaluate(objective, space.point, record)[0]
            value, grads, model_state = point.value, space.tree(point.gradient), None
        else:
            (value, model_state), grads = jax.value_and_grad(call, has_aux=True)(at.params)
            grads = jax.tree.map(jnp.conj, grads)

        def move(tx: Any) -> tuple:
            updates, opt_state = tx.update(
                grads, at.opt_state, at.params, value=value, grad=grads, value_fn=value_fn
            )
            moved = apply_updates(at.params, updates), opt_state, model_state
            return jax.tree.map(lambda new, old: cast(new, old.dtype), moved, at[:3])

        # A sum is not finite if any of its terms is not, and is the cheapest way to ask.
        sums = [widen(x).sum().real for x in Layout((value, grads, model_state)).trainable]
        finite = jnp.isfinite(sum(sums))
        good = finite & ~at.diverged
        if self.vectorized and isinstance(self.tx, Transformation):
            # Under `vmap` a `cond` selects at the very end, which costs a copy of the state.
            params, opt_state, new = move(Runner(in_sequence(OnlyIf(good), rule_of(self.tx))))
            model_state = v.select(good, new, at.model_state)
        else:
            params, opt_state, model_state = jax.lax.cond(
                good, lambda: move(self.tx), lambda: at[:3]
            )

        first = finite & jnp.isinf(at.ceiling)
        ceiling = jnp.where(first, EXPLOSION * jnp.maximum(abs(value), 1), at.ceiling).astype("f4")
        exploded = jnp.where(
            jnp.where(finite, value > ceiling, at.exploded > 0), at.exploded + 1, 0
        )
        nonfinite = jnp.where(finite, 0, at.nonfinite + 1)
        diverged = at.diverged | (exploded >= EXPLODED_STEPS) | (nonfinite >= self.pace.patience)
        counts = at.steps + 1, at.skipped + (~finite & ~at.diverged)
        return Position(
            params, opt_state, model_state, at.seed, *counts, ceiling, exploded, nonfinite, diverged
        ), value

    def run(
        self, at: Position, data: tuple, held_out: tuple | None, stop: Any
    ) -> tuple[Position, Log]:
        """Train until `at.steps` is `stop`, at most `pace.log_rows` steps away."""
        size, every, first = self.pace.batch_size, self.pace.evaluate_every, at.steps
        count = count_examples(data) if size else 1
        whole, rest = divmod(count, size or 1)
        period = whole + bool(rest)

        def going(carry: tuple) -> jax.Array:
            # Under `vmap`, a test that differs between runs would cost a select on everything.
            unfinished = carry[0].steps < stop
            return unfinished if self.vectorized else unfinished & ~carry[0].diverged

        def advance(carry: tuple, rows: int | None) -> tuple:
            at, log = carry
            batch, row = data, at.steps - first
            if rows and size:
                places = at.steps % period * size + jnp.arange(rows)
                batch = take_rows(
                    data, shuffled(places, count, scramble(at.steps // period, at.seed))
                )
            at, value = self.step(at, batch)
            path = log.params and jax.tree.map(
                lambda rows, x: rows.at[row].set(x), log.params[0], at.params
            )
            log = log._replace(loss=log.loss.at[row].set(value), params=log.params and [path])
            if held_out is not None and every:
                due = lambda: log.held_out.at[row].set(self.evaluate(at, held_out))
                log = log._replace(held_out=v.when(at.steps % every == 0, due, log.held_out))
            return at, log

        def epoch(carry: tuple) -> tuple:
            more = lambda carry: going(carry) & (carry[0].steps % period < whole)
            carry = jax.lax.while_loop(more, lambda carry: advance(carry, size), carry)
            return v.when(going(carry), lambda: advance(carry, rest), carry) if rest else carry

        blank = lambda x: jnp.full((self.pace.log_rows, *x.shape), jnp.nan, x.dtype)
        rows = blank(jnp.zeros((), v.dtype_of(jax.tree.leaves(at.params))).real)
        log = Log(rows, rows, [jax.tree.map(blank, at.params)] if self.pace.log_params else None)
        at, log = jax.lax.while_loop(going, epoch, (at, log)) if rest else epoch((at, log))
        return at, log._replace(params=log.params and log.params[0])


def ended_badly(at: Position) -> jax.Array:
    """Whether a run diverged, or was on its way when it ended."""
    most = jnp.minimum(at.steps, jnp.maximum(at.steps // 2, 3))
    return at.diverged | (at.nonfinite > 0) & (at.nonfinite >= most) | (at.exploded >= 2)
