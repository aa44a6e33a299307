"""Wall-clock time to tuned AdamW's final held-out loss.

Every optimizer gets 12 runs a task: a search along the rate, then one change at a time to the decay
rates and the weight decay. AdamW tunes at the task's length and the others at about half of it,
which is nearer the length that they need. Each winner is then run, for three seeds, at longer or
shorter lengths until two bracket the target, which is AdamW's mean. Every run has its own warm-up
and decay. Last, the winners are timed in turn at the length that they need.
"""

import argparse
import functools
import json
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from tasks import TASKS, trainer
from timing import print_machine, row, seconds, table

import gradtx

RUNS, SEEDS, LADDER = 12, range(3), 1.3


def optax_muon(rate, b1, b2, weight_decay):
    """At its best: attention kernels as matrices, and steps of AdamW's size."""

    def axes(p):
        rows = (0, 1) if p.ndim == 3 and p.shape[0] < p.shape[2] else (0,)
        columns = tuple(range(len(rows), p.ndim))
        return optax.contrib.MuonDimensionNumbers(rows, columns) if columns else None

    return optax.contrib.muon(
        rate,
        beta=b1,
        adam_b2=b2,
        weight_decay=weight_decay,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(axes, params),
    )


OPTIMIZERS = {"optax.adamw": optax.adamw, "gradtx.soap": gradtx.soap, "optax.muon": optax_muon}
CHOICES = {"b1": [0.5, 0.7, 0.8, 0.9, 0.95, 0.98], "b2": [0.8, 0.95, 0.99, 0.999]}
CHOICES["weight_decay"] = [1e-4, 0.1, 0.3]
START = {"rate": 0.01, "b1": 0.9, "b2": 0.95, "weight_decay": 1e-4}


def tune(loss_of):
    """Walk each setting downhill from START, within the budget. Returns every run."""
    runs = []

    def attempt(settings):
        if len(runs) < RUNS and all(settings != old for old, _ in runs):
            runs.append((settings, loss_of(**settings)))
        return min(runs, key=lambda run: run[1])[0]

    best = attempt(START)
    for name in "rate", "b1", "b2", "weight_decay", "rate":
        values = CHOICES.get(name, [START["rate"] * 2.0**k for k in range(-6, 7)])
        for direction in (1, -1) if name == "rate" else (-1, 1):
            while 0 <= (index := values.index(best[name]) + direction) < len(values):
                best = attempt(best | {name: values[index]})
                if best[name] != values[index]:
                    break
    return runs


def steps_needed(loss_at, steps, target):
    """The length at which the final loss crosses the target, interpolated in logarithms."""
    loss = loss_at(steps)
    factor = LADDER if loss > target else 1 / LADDER
    for _ in range(6):
        other = round(steps * factor)
        if (loss_at(other) > target) != (loss > target):
            share = np.log(target / loss) / np.log(loss_at(other) / loss)
            return round(steps * (other / steps) ** share)
        steps, loss = other, loss_at(other)
    return None


def search(task):
    """Everything that does not depend on the clock."""
    found = {}
    for name, build in OPTIMIZERS.items():
        run, evaluate = trainer(task, build)

        @functools.cache
        def loss(steps, seed, run=run, evaluate=evaluate, **settings):
            return evaluate(run(steps, seed, **settings))

        length = task.steps if name == "optax.adamw" else task.steps // 2
        runs = tune(functools.partial(loss, length, seed=0))
        best = min(runs, key=lambda run: run[1])[0]
        found[name] = {"runs": runs, "settings": best}
        if name == "optax.adamw":
            finals = [loss(length, seed=seed, **best) for seed in SEEDS]
            found[name] |= {"losses": finals, "steps": [length] * len(SEEDS)}
            continue
        target = np.mean(found["optax.adamw"]["losses"])
        lengths = [
            steps_needed(functools.partial(loss, seed=seed, **best), length, target)
            for seed in SEEDS
        ]
        found[name]["steps"] = lengths
        if name == "gradtx.soap":
            untuned = min(runs[:3], key=lambda run: run[1])[0]
            found[name]["rate only"] = steps_needed(
                functools.partial(loss, seed=0, **untuned), length, target
            )
    return found


def clock(task, found):
    """Each optimizer's compilation time, and its time a step over a run of the length it needs."""
    runs, compiling, lengths = {}, {}, {}
    for name, build in OPTIMIZERS.items():
        run = functools.partial(trainer(task, build)[0], seed=0, **found[name]["settings"])
        compiling[name] = seconds(lambda run=run: run(1))
        lengths[name] = found[name]["steps"][0] or task.steps
        runs[name] = functools.partial(run, lengths[name])
    times = {name: seconds(run) for name, run in runs.items()}
    return {name: (times[name] / lengths[name], compiling[name]) for name in runs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--saved", type=Path, help="a folder that keeps each task's search")
    parser.add_argument("--search-only", action="store_true")
    parser.add_argument("--plot", help="where to save the picture")
    options = parser.parse_args()
    print_machine()
    columns = "task", "optimizer", "rate, b1, b2, decay", "steps", "seconds", "sooner", "compiling"
    table("Time to the target: the mean and range of three seeds", *columns)
    ax, sooner = plt.subplots(figsize=(7, 3.2), layout="constrained")[1], {}
    for place, title in enumerate(options.tasks):
        task, file = TASKS[title](), options.saved and options.saved / f"{title}.json"
        found = json.loads(file.read_text()) if file and file.exists() else search(task)
        if file:
            file.write_text(json.dumps(found))
        if options.search_only:
            continue
        for index, (name, (pace, compiling)) in enumerate(clock(task, found).items()):
            steps = np.array([n or np.inf for n in found[name]["steps"]])
            baseline = steps.mean() * pace if index == 0 else baseline  # noqa: F821
            ratios = baseline / (steps * pace)
            sooner.setdefault(name, []).append(ratio := baseline / (steps.mean() * pace))
            settings = ", ".join(f"{value:g}" for value in found[name]["settings"].values())
            lengths = f"{steps.mean():.0f} ({steps.min():.0f} to {steps.max():.0f})"
            row(
                title,
                name,
                settings,
                lengths,
                f"{baseline / ratio:.1f}",
                f"{ratio:.2f}",
                f"{compiling:.0f} s",
            )
            if only := found[name].get("rate only"):
                row(
                    title,
                    "the same, rate from three",
                    "",
                    only,
                    f"{only * pace:.1f}",
                    f"{baseline / only / pace:.2f}",
                    "",
                )
            spread = [[ratio - ratios.min()], [ratios.max() - ratio]]
            colour = ["0.7", "#0072B2", "#E69F00"][index]
            ax.bar(
                place + (index - 1) / 4,
                ratio,
                0.24,
                yerr=np.abs(spread),
                color=colour,
                label=name * (place == 0),
            )
    for name, ratios in sooner.items():
        print(f"\n{name}: {np.exp(np.log(ratios).mean()):.2f} times sooner, geometric mean")
    if options.plot:
        ax.set_xticks(range(len(options.tasks)), options.tasks)
        ax.set_ylabel("times sooner than tuned AdamW")
        ax.legend()
        ax.figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
