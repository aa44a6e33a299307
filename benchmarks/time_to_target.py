"""Wall-clock time to tuned AdamW's final held-out loss.

Every optimizer gets up to 14 runs a task. The rate, then each other setting, walks downhill until
both its neighbours are worse. AdamW tunes at the task's length and the others at 40% of it, which
is nearer the length that they need. Each winner is then run, for three seeds, at longer or shorter
lengths until two bracket the target, which is AdamW's mean. Every run has its own warm-up and
decay. Last, the winners are timed in turn at the length that they need.
"""

import argparse
import functools
import json
import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from peers import optax_muon
from tasks import TASKS, trainer
from timing import print_machine, row, seconds, table

import gradtx

RUNS, SEEDS, LADDER = 14, range(3), 1.25
BASELINE = "optax.adamw"
OPTIMIZERS = {BASELINE: optax.adamw, "optax.muon": optax_muon, "gradtx.soap": gradtx.soap}
START = {"rate": 0.01, "b1": 0.9, "b2": 0.95, "weight_decay": 1e-4}
SOAP_DEFAULTS = START | {"b1": 0.8}
GRID = {
    "rate": [START["rate"] * 2.0**k for k in range(-6, 7)],
    "b1": [0.0, 0.5, 0.8, 0.9, 0.95, 0.98],
    "b2": [0.5, 0.8, 0.95, 0.99, 0.999, 0.9999],
    "weight_decay": [1e-4, 0.03, 0.2, 1.0],
}


def recorded(task, build, file):
    """`loss(steps, seed, **settings)`, which makes each run once and keeps its result in `file`."""
    run, evaluate = trainer(task, build)
    known = json.loads(file.read_text()) if file.exists() else {}

    def loss(steps, seed, **settings):
        if (key := json.dumps([steps, seed, settings])) not in known:
            known[key] = evaluate(run(steps, seed, **settings))
            file.write_text(json.dumps(known, indent=0))
        return known[key]

    return loss


def neighbours(settings, name):
    at = GRID[name].index(settings[name])
    return [settings | {name: GRID[name][i]} for i in (at + 1, at - 1) if 0 <= i < len(GRID[name])]


def tune(loss_of, start):
    """The settings of every run, best first."""
    tried = [start]
    for name in *GRID, "rate":
        while len(tried) < RUNS:
            best = min(tried, key=lambda settings: loss_of(**settings))
            untried = [settings for settings in neighbours(best, name) if settings not in tried]
            if not untried:
                break
            tried.append(untried[0 if name in ("rate", "weight_decay") else -1])
    return sorted(tried, key=lambda settings: loss_of(**settings))


def steps_needed(loss_at, steps, target, most):
    """The length at which the final loss crosses the target, interpolated in logarithms."""
    loss = loss_at(steps)
    factor = LADDER if loss > target else 1 / LADDER
    while (other := round(steps * factor)) <= most:
        if (loss_at(other) > target) != (loss > target):
            share = np.log(target / loss) / np.log(loss_at(other) / loss)
            return round(steps * (other / steps) ** share)
        steps, loss = other, loss_at(other)
    return np.inf


def search(title, names, folder):
    """For each contestant its optimizer, its settings and each seed's steps. No clock is read."""
    task, found = TASKS[title](), {}
    most = 3 * task.steps
    for name in names:
        loss = recorded(task, OPTIMIZERS[name], folder / f"{title}-{name}.json")
        length = task.steps if name == BASELINE else round(0.4 * task.steps)
        start = SOAP_DEFAULTS if name == "gradtx.soap" else START
        tried = tune(functools.partial(loss, length, 0), start)
        if name == BASELINE:
            target = np.mean([loss(length, seed, **tried[0]) for seed in SEEDS])
            found[name] = name, tried[0], [length] * len(SEEDS)
            continue
        contestants = {name: tried[0]}
        if name == "gradtx.soap" and title == "transformer":
            three = [start, *neighbours(start, "rate")]
            contestants["soap, rate alone"] = min(three, key=lambda s: loss(length, 0, **s))
        for label, settings in contestants.items():
            steps = [length]
            for seed in SEEDS:
                at = functools.partial(loss, seed=seed, **settings)
                steps.append(steps_needed(at, min(steps[-1], most), target, most))
            found[label] = name, settings, steps[1:]
    return found


def clock(task, found):
    """For each contestant's first seed: time a step, compilation time, and both final losses."""
    trainers, compiling, clocks = {}, {}, {}
    for label, (name, settings, steps) in found.items():
        if name not in trainers:
            trainers[name] = trainer(task, OPTIMIZERS[name])
            compiling[name] = seconds(functools.partial(trainers[name][0], 1, 0, **START))
        (run, final_loss), started = trainers[name], time.perf_counter()
        params = jax.block_until_ready(run(length := min(steps[0], 3 * task.steps), 0, **settings))
        pace = (time.perf_counter() - started) / length
        clocks[label] = pace, compiling[name], (final_loss(params, True), final_loss(params))
    return clocks


def plot(sooner, path):
    """One bar for each optimizer and task, with the range of the seeds."""
    ax = plt.subplots(figsize=(7, 3.2), layout="constrained")[1]
    for index, (name, colour) in enumerate(
        zip(OPTIMIZERS, ["0.7", "#E69F00", "#0072B2"], strict=True)
    ):
        mean, low, high = np.transpose(list(sooner[name].values()))
        places = np.arange(len(mean)) + (index - 1) / 4
        ax.bar(places, mean, 0.24, yerr=abs(mean - [low, high]), color=colour, label=name)
    ax.set_xticks(range(len(sooner[BASELINE])), sooner[BASELINE])
    ax.set_ylabel("times sooner than tuned AdamW")
    ax.legend()
    ax.figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saved", type=Path, help="a folder for the runs' losses, to resume from")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--search-only", nargs="*", choices=OPTIMIZERS, metavar="OPTIMIZER")
    parser.add_argument("--plot", help="where to save the picture")
    options = parser.parse_args()
    options.saved.mkdir(exist_ok=True)
    names = dict.fromkeys([BASELINE, *(options.search_only or OPTIMIZERS)])
    searches = {title: search(title, names, options.saved) for title in options.tasks}
    if options.search_only is not None:
        return print(searches)

    print_machine()
    columns = "task", "optimizer", "rate, b1, b2, decay", "steps", "seconds", "sooner", "compiling"
    table(
        "Time to the target: the median and range of three seeds",
        *columns,
        "training, held-out loss",
    )
    sooner = {}
    for title, found in searches.items():
        clocks = clock(TASKS[title](), found)
        baseline = found[BASELINE][2][0] * clocks[BASELINE][0]
        for label, (_, settings, steps) in found.items():
            pace, compiling, losses = clocks[label]
            lengths = np.median(steps), max(steps), min(steps)
            ratios = sooner.setdefault(label, {})[title] = baseline / pace / np.array(lengths)
            row(
                title,
                label,
                ", ".join(f"{value:g}" for value in settings.values()),
                "{0:.0f} ({2} to {1})".format(*lengths),
                f"{baseline / ratios[0]:.1f}",
                f"{ratios[0]:.2f}",
                f"{compiling:.0f} s",
                "{:.3g}, {:.3g}".format(*losses),
            )
    for name in OPTIMIZERS:
        logs = np.log([ratios[0] for ratios in sooner[name].values()])
        every, three = np.exp([logs.mean(), logs[:3].mean()])
        print(f"\n{name}, geometric mean: {every:.2f} on all tasks, {three:.2f} on the first three")
    if options.plot:
        plot(sooner, options.plot)


if __name__ == "__main__":
    main()
