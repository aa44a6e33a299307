"""`fit`: a training loop that can be stopped and taken up again."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.core.leaves import Layout
from gradtx.core.restoring import restore_state
from gradtx.core.transformation import Stage, for_compiling, rule_of
from gradtx.first_order.iterates import has_average
from gradtx.first_order.progress import is_state
from gradtx.progress_bar import open_bar
from gradtx.second_order.search import has_search, with_record
from gradtx.settings import COUNT, Interval, Tree
from gradtx.staging.compiling import call_compiled
from gradtx.training.batching import Batching, Stream, batching, held_out_arrays, is_stream
from gradtx.training.loop import LoopState, begin, check_noise
from gradtx.training.losses import Loss, Metrics
from gradtx.training.models import merged, model_of
from gradtx.training.result import Fit, FitHistory, continued
from gradtx.training.run import Run, follow, over_arrays
from gradtx.training.saving import Checkpoints, Folder, name_of, summary

SEED = Interval(0, 2**32, integer=True)


def fit(
    loss: Callable,
    params: Tree | Fit,
    data: Any,
    tx: Stage,
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    held_out: Any = None,
    evaluate_every: int | None = None,
    opt_state: Tree = None,
    model_state: Tree = None,
    seed: int = 0,
    metrics: Metrics = None,
    callback: Callable[[Fit], bool | None] | None = None,
    checkpoint: Folder | None = None,
    save_every: int | None = None,
    keep_params: bool = False,
    progress: bool = True,
) -> Fit:
    """Train `loss(params, *batch)`, a mean over examples, with a gradtx or Optax transformation.

    A loss with a parameter named `key` or `rng` gets a new random key at each step. One with a
    parameter named `train` gets `False` there during evaluation. Steps whose loss or gradient is
    not finite are skipped. The run stops as "diverged" when that goes on, or when the loss stays
    above 10,000 times `max(|first loss|, 1)`. On Ctrl-C it returns what it has.

    Args:
        loss: with `model_state`, it also takes `state=` and returns `(loss, new state)`.
        params: the start, or an earlier result to go on from. An nnx or Equinox model is given to
            the loss as it is, and in evaluation mode for `held_out`. It does not change.
        data: a tuple of arrays with one row for each example, one array or dict of them, or an
            iterable of such batches. `()` with `steps` runs a loss that takes no data.
        tx: the optimizer.
        batch_size: 1 for stochastic descent, `None` for the full batch. Each epoch is shuffled
            anew, and its last batch may be smaller.
        epochs: how many passes to add. The default is 1.
        steps: how many steps to add, in place of `epochs`.
        held_out: arrays like `data`, to evaluate on.
        evaluate_every: in steps. By default once an epoch, or every 100 batches of an iterable.
        opt_state: a state of `tx` to start from, as from your own loop or `from_optax`.
        model_state: what the model carries but does not train, such as batch statistics.
        seed: for the order of the examples and the keys.
        metrics: functions like the loss, by name, to measure on `held_out` beside it.
        callback: gets the result so far every `evaluate_every` steps. `True` from it stops the run.
        checkpoint: a folder to save the run in, with Orbax. The same call then goes on from the
            last save, and `epochs` or `steps` count from the run's start.
        save_every: in steps. By default once a minute. The end is always saved.
        keep_params: record the parameters after every step.
        progress: show a progress bar.

    >>> x = jnp.linspace(0, 1, 50)
    >>> loss = lambda slope, x, y: ((slope * x - y) ** 2).mean()
    >>> data, tx = (x, 3 * x), gradtx.sgd(0.5)
    >>> result = gradtx.fit(loss, 0, data, tx, batch_size=8, epochs=10, progress=False)
    >>> print(result.status, f"{result.params:.3f}")
    finished 3.000
    """
    rule_of(tx)
    stream = Stream(data, epochs, steps) if is_stream(data) else None
    if stream and batch_size is not None:
        raise ValueError("batch_size applies to arrays, and an iterable brings its own batches")
    source = Batching((), None, 100, 0) if stream else batching(data, batch_size, epochs, steps)
    held_out, earlier = held_out_arrays(held_out), params if isinstance(params, Fit) else None
    if metrics and held_out is None:
        raise ValueError("metrics are measured on held_out: pass some, or the training data")
    every = (
        source.period if evaluate_every is None else COUNT.check("evaluate_every", evaluate_every)
    )
    save_every = None if save_every is None else COUNT.check("save_every", save_every)

    user_loss = Loss(loss, model_of(earlier.params if earlier else params), metrics)
    optimizer = for_compiling(tx, user_loss.model.trained)
    user_loss.model.set_aside_frozen(rule_of(tx))
    at = _start(user_loss, optimizer, earlier, opt_state, model_state, seed)
    check_noise(tx, at.opt_state, user_loss.is_random, bool(stream or source.batch_size))
    log_rows = 1 if stream else 64 if keep_params else 4096
    options = source.options(every, log_rows, keep_params, len(user_loss.metrics))
    history = continued(
        earlier and earlier.history, at.params if keep_params else None, list(user_loss.metrics)
    )
    first = len(history.loss)

    with contextlib.ExitStack() as stack:
        saves = None
        if checkpoint is not None:
            identity = _identity(at, history, tx, source, user_loss.model.frozen)
            saves = stack.enter_context(
                contextlib.closing(Checkpoints(checkpoint, identity, save_every))
            )
            at, history = saves.restore(at, history)
        run = Run(
            user_loss, optimizer, options, held_out, 1 if stream else source.batch_size, at, history
        )
        chunks: Iterator
        if stream:
            chunks = (run.advance(batch, 1) for batch in stream.after(run.steps - first))
        else:
            pauses = [n for n in (callback and every, saves and save_every) if n]
            chunks = over_arrays(run, source.data, first + source.steps, pauses)
        total = steps if stream else source.steps
        bar = stack.enter_context(
            open_bar(progress, total=total, initial=run.steps - first, unit="step")
        )
        status = follow(run, chunks, bar, saves, callback)
        status = "out of data" if status == "finished" and stream and stream.ran_out else status
        bar.set_description(status)
        if saves and status != "diverged":
            saves.save(run.at, run.history())
    return run.result(status)


def _start(
    loss: Loss,
    optimizer: Any,
    earlier: Fit | None,
    opt_state: Tree,
    model_state: Tree,
    seed: int,
) -> LoopState:
    trained, frozen = loss.model.trained, loss.model.frozen
    if earlier is None:
        seed = np.uint32(SEED.check("seed", seed))
        at = call_compiled(_begin, optimizer, (trained, loss.carried(model_state), seed, frozen))
    elif earlier.status == "diverged":
        raise ValueError(
            "this run diverged, so it cannot go on: start again with a lower rate. "
            "curvature.report(..., optimizer=(tx, state)) at the start gives the stable limit"
        )
    else:
        opt_state = earlier.opt_state if opt_state is None else opt_state
        if earlier.last_params is not None and has_average(opt_state):
            layout = Layout(trained)
            trained = layout.place(layout.pick(merged(earlier.last_params, trained), "last_params"))
        at = LoopState(trained, None, loss.carried(earlier.model_state), *earlier.position)
    if opt_state is None:
        return at
    whole = merged(trained, frozen)
    if is_state(opt_state) and _differs(opt_state, jax.eval_shape(optimizer.init, whole)):
        opt_state = restore_state(opt_state, optimizer, whole)
    if has_search(opt_state):  # Its last evaluation says nothing if the data have changed since.
        opt_state = with_record(opt_state, value=opt_state["search"]["value"] + jnp.inf)
    return at._replace(opt_state=opt_state)


def _differs(state: Tree, other: Tree) -> bool:
    return len({jax.tree.structure(state), jax.tree.structure(other)}) > 1


def _identity(
    at: LoopState, history: FitHistory, tx: Any, source: Batching, frozen: Tree
) -> dict[str, str]:
    """What must be the same if a saved run is to go on."""
    leaves = jax.tree.leaves_with_path(at)
    types = repr([(jax.tree_util.keystr(path), x.shape, x.dtype.name) for path, x in leaves])
    return {
        "optimizer": name_of(tx),
        "model": f"{len(leaves)} arrays with checksum {zlib.crc32(types.encode())}",
        "frozen part": summary(frozen),
        "set of data": summary(source.data),
        "batch_size": str(source.batch_size),
        "seed": str(at.seed),
        "history": f"metrics={sorted(history.metrics)}, keep_params={history.params is not None}",
    }


def _begin(tx: Any, data: tuple) -> LoopState:
    return begin(tx, *data)
