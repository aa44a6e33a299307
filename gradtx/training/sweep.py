"""`sweep`: many training runs in one vectorized call."""

import functools
import inspect
import itertools
import numbers
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.arrays.dtypes import strong
from gradtx.progress_bar import open_bar
from gradtx.settings import COUNT, Tree, signature
from gradtx.staging.compiling import call_compiled
from gradtx.staging.jaxprs import footprint
from gradtx.training.batching import batching, held_out_arrays, is_stream
from gradtx.training.loop import Trainer, begin, check_noise, was_diverging
from gradtx.training.losses import Call, Loss, Metrics
from gradtx.training.models import model_of
from gradtx.training.ranking import Sweep, Trial
from gradtx.training.saving import Folder, computed_once, summary

_HOST_MEMORY = 2**31


class _Start(NamedTuple):
    trained: Tree
    carried: Tree
    trainer: Trainer
    is_random: bool


def sweep(
    loss: Callable,
    params: Tree | Callable[[jax.Array], Tree],
    data: Any,
    optimizers: Callable | Sequence[Callable] | Mapping[str, Callable],
    grid: Sequence[float] | Mapping[str, Any],
    *,
    seeds: int = 1,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    held_out: Any = None,
    model_state: Tree = None,
    metrics: Metrics = None,
    callback: Callable[[Trial], None] | None = None,
    checkpoint: Folder | None = None,
    keep_params: bool = False,
    memory: int | None = None,
    progress: bool = True,
) -> Sweep:
    """Run `fit` for every setting of every optimizer, and rank them by their final loss.

    That is the held-out loss if there is one. Each optimizer compiles once, and once more for each
    value of a setting that is not a real number, or that the function needs in Python.

    Args:
        loss: as in `fit`, like the arguments not listed here. The data must be arrays.
        params: the start, or a function that makes one from a random key.
        optimizers: a function such as `gradtx.adam`, or a list or dict of them.
        grid: learning rates, a dict of each argument's values, or one of those for each optimizer.
        seeds: how many runs of each setting, with seeds 0, 1, ...
        metrics: measured at the end, on the data that give the final loss.
        callback: gets each trial when it is done.
        checkpoint: a folder in which to save each optimizer's finished runs, with Orbax. A later
            call skips those whose program, data and settings are the same.
        memory: the bytes that runs may take at once. By default half of an accelerator's, or 2 GiB.

    >>> canyon, rates = gradtx.problems.canyon(10), [0.01, 0.1, 1]
    >>> print(gradtx.sweep(canyon, canyon.start, (), gradtx.sgd, rates, steps=20, progress=False))
    optimizer  learning_rate  training loss
    sgd        0.1            0.05794        best
    sgd        0.01           2.67
    sgd        1              diverged
    """
    if is_stream(data):
        raise TypeError("sweep needs arrays, since every run must see the same examples")
    source, held_out = batching(data, batch_size, epochs, steps), held_out_arrays(held_out)
    options = source.options(None, max(source.steps, 1), keep_params, len(metrics or ()))
    seeds = COUNT.check("seeds", seeds)
    makes_params = (
        inspect.isroutine(params)
        or isinstance(params, functools.partial)
        or hasattr(params, "lower")
    )
    model_state, evaluated = jax.tree.map(strong, model_state), held_out or source.data

    def prepare(params: Tree) -> _Start:
        user_loss = Loss(loss, model_of(params), metrics)
        trained, carried = user_loss.model.trained, user_loss.carried(model_state)
        example = Call(trained, carried, np.uint32(0), np.int32(0), ())
        losses = user_loss.for_training(example._replace(data=source.data), source.batch_size)
        evaluation = user_loss.for_evaluation(example._replace(data=evaluated), source.batch_size)
        trainer = Trainer(losses, evaluation, None, options, vectorized=True)
        return _Start(trained, carried, trainer, user_loss.is_random)

    start = (lambda key: prepare(params(key))) if makes_params else prepare(params)
    shared = source.data, evaluated, np.int32(source.steps)
    memory = _default_memory() if memory is None else memory

    factories = _named(optimizers)
    grids = {name: _grid_for(name, factory, grid, factories) for name, factory in factories.items()}
    groups = [
        (name, *group) for name in factories for group in _groups(factories[name], grids[name])
    ]

    def run_group(factory: Callable, fixed: dict, group: list[tuple]) -> list[tuple]:
        """For each point of a group: its runs' final measures, divergence, losses and paths."""
        varied = [key for key in group[0][0] if key not in fixed]
        columns = {key: np.repeat([float(p[key]) for p, _ in group], seeds) for key in varied}
        runs = columns, np.tile(np.arange(seeds, dtype="u4"), len(group))
        call = start, functools.partial(factory, **fixed) if fixed else factory, memory, seeds
        outcomes = _run_or_recall(call, (runs, shared), checkpoint)
        by_point = jax.tree.map(
            lambda x: np.asarray(x).reshape(len(group), seeds, *x.shape[1:]), outcomes
        )
        return [jax.tree.map(operator.itemgetter(at), by_point) for at in range(len(group))]

    trials = []
    for name, fixed, group in open_bar(progress, iterable=groups, unit="optimizer"):
        try:
            outcomes = run_group(factories[name], dict(fixed), group)
        except jax.errors.ConcretizationTypeError:
            # The factory looks at a setting's value, as Optax's cosine schedule with warm-up does.
            outcomes = [run_group(factories[name], point[0], [point])[0] for point in group]
        for (point, tx), (measures, diverged, curves, paths) in zip(group, outcomes, strict=True):
            final, *others = measures.T
            failed = bool(diverged.any() or not np.isfinite(final).all())
            measured = dict(zip(sorted(metrics or ()), others, strict=True))
            trials.append(Trial(name, point, tx, final, failed, curves, paths, measured))
            if callback:
                callback(trials[-1])
    return Sweep(trials, grids, "training loss" if held_out is None else "held-out loss")


def _default_memory() -> int:
    device = jax.local_devices()[0].memory_stats() or {}
    return device["bytes_limit"] // 2 if "bytes_limit" in device else _HOST_MEMORY


def _named(optimizers: Any) -> dict[str, Callable]:
    if not isinstance(optimizers, Mapping):
        factories = (
            [optimizers] if callable(optimizers) or hasattr(optimizers, "init") else optimizers
        )
        names = [getattr(getattr(f, "func", f), "__name__", "optimizer") for f in factories]
        unique = [
            name if names.count(name) == 1 else f"{name} {i + 1}" for i, name in enumerate(names)
        ]
        optimizers = dict(zip(unique, factories, strict=True))
    if not optimizers or not all(map(callable, optimizers.values())):
        raise TypeError("pass functions that build optimizers, such as gradtx.adam, uncalled")
    return dict(optimizers)


def _grid_for(name: str, factory: Callable, grid: Any, names: Mapping) -> dict[str, list]:
    if isinstance(grid, Mapping) and grid.keys() == names.keys():
        grid = grid[name]
    if not isinstance(grid, Mapping):
        grid = {next(iter(signature(factory).parameters)): grid}
    as_list = lambda x: (
        list(x) if isinstance(x, list | tuple | range) else np.atleast_1d(x).tolist()
    )
    grid = {key: as_list(values) for key, values in grid.items()}
    if not all(grid.values()):
        raise ValueError(f"the grid for {name} has a setting with no values: {grid}")
    return grid


def _groups(factory: Callable, grid: dict[str, list]) -> list[tuple[tuple, list[tuple]]]:
    """The grid's points and their optimizers, grouped by the settings that cannot be traced."""
    parameters = signature(factory).parameters

    def is_real(key: str, value: Any) -> bool:
        counts = key in parameters and type(parameters[key].default) is int
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and not counts

    static = [key for key, values in grid.items() if not all(is_real(key, x) for x in values)]
    groups: dict[tuple, list[tuple]] = {}
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        # Traced settings escape the factory's checks, so it is called here too.
        fixed = tuple((key, point[key]) for key in static)
        groups.setdefault(fixed, []).append((point, factory(**point)))
    return list(groups.items())


def _run_or_recall(call: tuple, data: tuple, checkpoint: Folder | None) -> tuple:
    """`_run_all(*call, data)`, unless the folder has the result of that program on those data."""
    compute = lambda: call_compiled(_run_all, *call, data)
    if checkpoint is None:
        return compute()
    program, like = jax.make_jaxpr(functools.partial(_run_all, *call), return_shape=True)(data)
    arrays = [jnp.asarray(x) for x in (*program.consts, *jax.tree.leaves(data))]
    settings = data[0][0]
    identity = re.sub(r"0x\w+", "", str(program)) + summary(arrays) + repr(settings)
    return computed_once(checkpoint, identity, like, compute)


def _run_all(start: Any, factory: Callable, memory: int, seeds: int, data: tuple) -> tuple:
    """`start` is a `_Start`, or a function from a random key to one."""
    runs, (train, evaluated, steps) = data

    @jax.jit
    def run_one(run: tuple) -> tuple:
        # Runs that are known to share their seed shuffle and gather each batch once for all.
        settings, seed = run[0], run[1] if seeds > 1 else np.uint32(0)
        tx = factory(**settings)
        trained, carried, own, is_random = start(jax.random.key(seed)) if callable(start) else start
        at = begin(tx, trained, carried, seed)
        check_noise(tx, at.opt_state, is_random, own.options.batch_size is not None)
        at, log = own._replace(tx=tx).run(at, train, None, steps)
        path = None
        if own.options.log_params:
            path = jax.tree.map(
                lambda x, rows: jnp.concatenate([x[None], rows]), trained, log.params
            )
        return own.evaluation(at.evaluated(evaluated)), was_diverging(at), log.loss, path

    bytes_a_run = footprint(jax.make_jaxpr(run_one)(jax.tree.map(lambda x: x[0], runs))) // 4
    count = len(runs[1])
    rounds = -(-count // max(memory // max(bytes_a_run, 1), 1))
    # Equal rounds share one compilation, so the last one repeats some runs.
    padded = np.arange(rounds * -(-count // rounds)).reshape(rounds, -1) % count
    outcomes = jax.lax.map(jax.vmap(run_one), jax.tree.map(lambda x: x[padded], runs))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], outcomes)
