"""The compiled training loop behind `fit` and `sweep`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.arrays.dtypes import cast, strong, widen
from gradtx.arrays.numerics import hash_bits
from gradtx.core.adapter import Adapter, accepted_by
from gradtx.core.algebra import in_sequence
from gradtx.core.binding import unfrozen
from gradtx.core.leaves import Layout, apply_updates
from gradtx.core.optimizer import Optimizer
from gradtx.core.transformation import rule_of
from gradtx.data import count_examples
from gradtx.first_order.guards import OnlyIf
from gradtx.first_order.iterates import eval_params
from gradtx.linalg import vectors as v
from gradtx.second_order.objective import Objective, Problem
from gradtx.second_order.search import recall_or_evaluate, recorded
from gradtx.settings import Tree
from gradtx.training.losses import Call
from gradtx.training.models import merged
from gradtx.training.shuffle import shuffled

EXPLOSION, EXPLODED_STEPS = 1e4, 5


class LoopState(NamedTuple):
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

    def call(self, data: tuple) -> Call:
        return Call(self.params, self.model_state, self.seed, self.steps, data)

    def evaluated(self, data: tuple) -> Call:
        return self.call(data)._replace(params=eval_params(self.opt_state, self.params))


class Log(NamedTuple):
    """One row for each step. `held_out` has the loss and each metric, where it was evaluated."""

    loss: jax.Array
    held_out: jax.Array
    params: Tree


class LoopOptions(NamedTuple):
    batch_size: int | None  # `None` for all the data at once.
    evaluate_every: int | None
    patience: int  # How many non-finite steps in a row mean that the data are not to blame.
    log_rows: int
    log_params: bool
    metrics: int = 0


def begin(tx: Any, trained: Tree, model_state: Tree, seed: Any, frozen: Tree = None) -> LoopState:
    opt_state, model_state = jax.tree.map(strong, (tx.init(merged(trained, frozen)), model_state))
    zero, ceiling, no = jnp.int32(0), jnp.float32(jnp.inf), jnp.array(False)
    return LoopState(
        trained, opt_state, model_state, jnp.uint32(seed), zero, zero, ceiling, zero, zero, no
    )


def check_noise(tx: Any, state: Tree, has_key: bool, minibatches: bool) -> None:
    """Refuse a second-order method on a loss that changes from step to step."""
    if not minibatches and not has_key:
        return
    optax_state = str(jax.tree.structure(state))
    is_second_order = any(rule.needs_fixed_loss for rule in rule_of(tx).walk())
    if is_second_order or "LBFGS" in optax_state or "ZoomLinesearch" in optax_state:
        cause = "minibatches" if minibatches else "a random key"
        raise ValueError(
            "a second-order method reads curvature from how the loss and its gradient change, "
            f"and with {cause} most of that change is noise: train on the full batch with a "
            "deterministic loss, or use gradtx.kl_shampoo, which is made for noise"
        )


class Trainer(NamedTuple):
    losses: dict[int, Callable]  # For each size of batch.
    evaluation: Callable | None
    tx: Any
    options: LoopOptions
    vectorized: bool = False
    frozen: Tree = None

    def step(
        self, at: LoopState, data: tuple, rows: jax.Array | None
    ) -> tuple[LoopState, jax.Array]:
        loss = self.losses[0 if rows is None else len(rows)]
        call = lambda params: loss(at.call(data)._replace(params=params, rows=rows))
        whole, trained = merged(at.params, self.frozen), Layout(at.params)
        value_fn: Any = lambda params: call(trained.place(trained.pick(params, "a point")))[0]
        value_fn.problem = Problem(data)
        record = recorded(at.opt_state, trained)
        if record and at.model_state is None:
            # The search has been here, unless this call of `fit` brought other data.
            space = v.Space(trained)
            objective = Objective(space, lambda x: value_fn(space.layout.restore(x)), Problem())
            point = recall_or_evaluate(objective, space.point, record)[0]
            value, grads, model_state = point.value, space.tree(point.gradient), None
        else:
            (value, model_state), grads = jax.value_and_grad(call, has_aux=True)(at.params)
            # `sweep` still has the leaves that this optimizer freezes. Their gradients are no use.
            moving = unfrozen(rule_of(self.tx), Layout(whole))
            grads = moving.place([jnp.conj(x) for x in moving.pick(grads, "the gradients")])

        def move(tx: Any) -> tuple:
            extras = accepted_by(tx.update, {"value": value, "grad": grads, "value_fn": value_fn})
            updates, opt_state = tx.update(grads, at.opt_state, whole, **extras)
            moved = apply_updates(at.params, updates), opt_state, model_state
            return jax.tree.map(lambda new, old: cast(new, old.dtype), moved, at[:3])

        # A sum is not finite if any of its terms is not, and is the cheapest way to ask.
        sums = [widen(x).sum().real for x in Layout((value, grads, model_state)).trainable]
        finite = jnp.isfinite(sum(sums))
        good = finite & ~at.diverged
        if self.vectorized and not isinstance(rule_of(self.tx), Adapter):
            # Under `vmap` a `cond` selects at the very end, which costs a copy of the state.
            params, opt_state, new = move(Optimizer(in_sequence(OnlyIf(good), rule_of(self.tx))))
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
        diverged = at.diverged | (exploded >= EXPLODED_STEPS) | (nonfinite >= self.options.patience)
        counts = at.steps + 1, at.skipped + (~finite & ~at.diverged)
        return LoopState(
            params, opt_state, model_state, at.seed, *counts, ceiling, exploded, nonfinite, diverged
        ), value

    def run(
        self, at: LoopState, data: tuple, held_out: tuple | None, stop: Any
    ) -> tuple[LoopState, Log]:
        """Train until `at.steps` is `stop`, at most `options.log_rows` steps away."""
        size, every, first = self.options.batch_size, self.options.evaluate_every, at.steps
        count = count_examples(data) if size else 1
        whole, rest = divmod(count, size or 1)
        period = whole + bool(rest)

        def going(carry: tuple) -> jax.Array:
            # Under `vmap`, a test that differs between runs would cost a select on everything.
            unfinished = carry[0].steps < stop
            return unfinished if self.vectorized else unfinished & ~carry[0].diverged

        def advance(carry: tuple, length: int | None) -> tuple:
            at, log = carry
            rows, row = None, at.steps - first
            if length and size:
                places = at.steps % period * size + jnp.arange(length)
                rows = shuffled(places, count, hash_bits(at.steps // period, at.seed))
            at, value = self.step(at, data, rows)
            path = log.params and jax.tree.map(
                lambda rows, x: rows.at[row].set(x), log.params[0], at.params
            )
            log = log._replace(loss=log.loss.at[row].set(value), params=log.params and [path])
            if held_out is not None and every and (evaluate := self.evaluation):
                due = lambda: log.held_out.at[row].set(evaluate(at.evaluated(held_out)))
                log = log._replace(held_out=v.when(at.steps % every == 0, due, log.held_out))
            return at, log

        def epoch(carry: tuple) -> tuple:
            more = lambda carry: going(carry) & (carry[0].steps % period < whole)
            carry = jax.lax.while_loop(more, lambda carry: advance(carry, size), carry)
            return v.when(going(carry), lambda: advance(carry, rest), carry) if rest else carry

        blank = lambda x: jnp.full((self.options.log_rows, *x.shape), jnp.nan, x.dtype)
        rows = blank(jnp.zeros((), v.dtype_of(jax.tree.leaves(at.params))).real)
        measures = blank(jnp.zeros(1 + self.options.metrics, rows.dtype))
        path = [jax.tree.map(blank, at.params)] if self.options.log_params else None
        log = Log(rows, measures, path)
        at, log = jax.lax.while_loop(going, epoch, (at, log)) if rest else epoch((at, log))
        return at, log._replace(params=log.params and log.params[0])


def was_diverging(at: LoopState) -> jax.Array:
    """Whether a run diverged, or was on its way when it ended."""
    most = jnp.minimum(at.steps, jnp.maximum(at.steps // 2, 3))
    return at.diverged | (at.nonfinite > 0) & (at.nonfinite >= most) | (at.exploded >= 2)
