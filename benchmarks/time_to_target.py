"""Wall-clock time to one held-out loss, tuned AdamW's last, for AdamW, two Muons and KL-Shampoo.

Every optimizer gets up to 14 runs a task. The rate, then each other setting, walks downhill until
both its neighbours are worse. Optax's Muon gets one more run, to choose between all matrices and
the hidden ones, and gradtx's Muon takes over its settings with no run of its own. AdamW tunes at
the task's length. The others start from twice its rate, and tune at 40% of that length, which is
nearer the one that they need. One that has not arrived by twice that length tunes once more, at the
task's. Each winner is then run, for three seeds, at longer or shorter lengths until two bracket the
target, which is AdamW's mean. Every run has its own warm-up and decay. Last, each winner is clocked
at the length that each seed needs.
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

RUNS, SEEDS, LADDER, LONGEST = 14, range(3), 1.25, 3
ADAMW, MUON, OUR_MUON, OURS = "optax.adamw", "optax.muon", "gradtx.muon", "gradtx.kl_shampoo"
RATE_ALONE = f"{OURS}, rate alone"


def all_but_vectors(params):
    """Optax's Muon never decays vectors, so its settings carry over only with this mask."""
    layout = gradtx.extend.Layout(params)
    return layout.place([role != "vector" for role in gradtx.extend.roles(layout)])


OPTIMIZERS = {
    ADAMW: optax.adamw,
    MUON: optax_muon,
    OUR_MUON: functools.partial(gradtx.muon, mask=all_but_vectors),
    OURS: gradtx.kl_shampoo,
}
START = {"rate": 0.01, "b1": 0.9, "b2": 0.95, "weight_decay": 1e-4}
OWN_START = {MUON: {"hidden_only": False}, OURS: {"b1": 0.85, "b2": 0.9}}  # Its defaults.
GRID = {
    "rate": [START["rate"] * 2.0**k for k in range(-6, 7)],
    "b1": [0.0, 0.5, 0.8, 0.9, 0.95, 0.98],
    "b2": [0.5, 0.8, 0.95, 0.99, 0.999, 0.9999],
    "weight_decay": [1e-4, 0.03, 0.2, 1.0],
}


def trainer_of(task, name):
    build = OPTIMIZERS[name]
    return trainer(task, functools.partial(build, outer=task.outer) if name == MUON else build)


def saved(fn, file):
    """`fn`, which makes each call once and keeps its result in `file`."""
    known = json.loads(file.read_text()) if file.exists() else {}

    def once(steps, seed, **settings):
        if (key := json.dumps([steps, seed, settings])) not in known:
            known[key] = fn(steps, seed, **settings)
            file.with_suffix(".new").write_text(json.dumps(known, indent=0))
            file.with_suffix(".new").replace(file)
        return known[key]

    return once


def neighbours(settings, name):
    if name == "hidden_only":
        return [settings | {name: not settings[name]}]
    above = [x for x in GRID[name] if x > settings[name]][:1]
    below = [x for x in GRID[name] if x < settings[name]][-1:]
    return [settings | {name: x} for x in above + below]


def tune(loss_of, start):
    """The best settings that the walk finds."""
    tried, switches = [start], [name for name in start if name not in GRID]
    best = lambda: min(tried, key=lambda settings: loss_of(**settings))
    for name in "rate", *switches, "b1", "b2", "weight_decay", "rate":
        while len(tried) < RUNS + len(switches):
            untried = [settings for settings in neighbours(best(), name) if settings not in tried]
            if not untried:
                break
            tried.append(untried[0 if name in ("rate", "weight_decay") else -1])
    return best()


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
    task = TASKS[title]()

    def losses(name):
        run, final_loss = trainer_of(task, name)
        loss = lambda steps, seed, **settings: final_loss(run(steps, seed, **settings))
        return saved(loss, folder / f"{title}-{name}.json")

    loss = losses(ADAMW)
    adamw = tune(functools.partial(loss, task.steps, 0), START)
    target = np.mean([loss(task.steps, seed, **adamw) for seed in SEEDS])
    found = {ADAMW: (ADAMW, adamw, [task.steps] * len(SEEDS))}
    most = LONGEST * task.steps
    for name in (name for name in names if name != ADAMW):
        loss, length = losses(name), round(0.4 * task.steps)
        start = START | {"rate": 2 * adamw["rate"]} | OWN_START.get(name, {})
        if name == OUR_MUON:
            settings = {key: found[MUON][1][key] for key in GRID}
        else:
            settings = tune(functools.partial(loss, length, 0), start)
            at = functools.partial(loss, seed=0, **settings)
            if steps_needed(at, length, target, 2 * length) == np.inf:
                length = task.steps
                settings = tune(functools.partial(loss, length, 0), settings)
        contestants = {name: settings}
        if name == OURS:
            three = [start, *neighbours(start, "rate")]
            contestants[RATE_ALONE] = min(three, key=lambda settings: loss(length, 0, **settings))
        for label, settings in contestants.items():
            steps = [length]
            for seed in SEEDS:
                at = functools.partial(loss, seed=seed, **settings)
                steps.append(steps_needed(at, min(steps[-1], most), target, most))
            found[label] = name, settings, steps[1:]
    return found


def clock(title, found, folder):
    """For each contestant and seed: its seconds, those of compiling, and both final losses."""
    task = TASKS[title]()
    trainers = {name: trainer_of(task, name) for name in OPTIMIZERS}

    def timed(steps, seed, name, **settings):
        run, final_loss = trainers[name]
        compiling, started = seconds(lambda: run(1, seed, **settings)), time.perf_counter()
        params = jax.block_until_ready(run(steps, seed, **settings))
        return (
            time.perf_counter() - started,
            compiling,
            final_loss(params, True),
            final_loss(params),
        )

    timed, clocks = saved(timed, folder / f"{title}-clocks.json"), {label: [] for label in found}
    for seed in SEEDS:  # In turns, so that a slow spell of the machine falls on all.
        for label, (name, settings, steps) in found.items():
            length = min(steps[seed], LONGEST * task.steps)
            elapsed, *others = timed(length, seed, name=name, **settings)
            clocks[label].append([elapsed if length == steps[seed] else np.inf, *others])
    return {label: np.array(rows) for label, rows in clocks.items()}


def plot(sooner, path):
    """One bar for each optimizer and task, with the range of the seeds."""
    ax = plt.subplots(figsize=(7.5, 3.2), layout="constrained")[1]
    colours = dict(zip(OPTIMIZERS, ["0.7", "#E69F00", "#56B4E9", "#0072B2"], strict=True))
    for index, (name, colour) in enumerate(colours.items()):
        low, median, high = np.sort(list(sooner[name].values())).T
        places = np.arange(len(median)) + (index - 1.5) / 5
        ax.bar(places, median, 0.19, yerr=abs(median - [low, high]), color=colour, label=name)
    ax.set_xticks(range(len(sooner[ADAMW])), sooner[ADAMW])
    ax.set_ylabel("times sooner than tuned AdamW")
    ax.legend()
    ax.figure.savefig(path, dpi=110)


def report(searches, folder):
    """Print both tables, and return how much sooner than AdamW each seed arrived."""
    columns = "task", "optimizer", "rate, b1, b2, decay", "steps", "seconds", "sooner", "compiling"
    table("The median and range of three seeds", *columns, "training, held-out loss")
    sooner = {}
    for title, found in searches.items():
        clocks = clock(title, found, folder)
        for label, (_, settings, steps) in found.items():
            elapsed, compiling, *losses = clocks[label].T
            ratios = sooner.setdefault(label, {})[title] = np.median(clocks[ADAMW][:, 0]) / elapsed
            row(
                title if label == ADAMW else "",
                label + ", hidden only" * settings.get("hidden_only", False),
                ", ".join(f"{settings[name]:g}" for name in GRID),
                "{1} ({0} to {2})".format(*sorted(steps)),
                "{1:.1f} ({0:.1f} to {2:.1f})".format(*sorted(elapsed)),
                f"{np.median(ratios):.2f}",
                "" if label == RATE_ALONE else f"{compiling[0]:.1f} s",
                "{:.3g}, {:.3g}".format(*np.median(losses, axis=1)),
            )

    medians = {label: np.median(list(tasks.values()), axis=1) for label, tasks in sooner.items()}
    mean = lambda ratios: f"{np.exp(np.log(ratios).mean()):.2f}"
    columns = "than AdamW", "than Optax's Muon", "on the last three tasks", "on its worst task"
    table("Times sooner, as a geometric mean", "optimizer", *columns)
    for label in list(medians)[1:]:
        over_muon = medians[label] / medians[MUON]
        row(label, *map(mean, [medians[label], over_muon, over_muon[-3:], over_muon.min()]))
    return sooner


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saved", type=Path, help="a folder for finished runs, to resume from")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--search-only", nargs="*", choices=OPTIMIZERS, metavar="OPTIMIZER")
    parser.add_argument("--plot", help="where to save the picture")
    options = parser.parse_args()
    options.saved.mkdir(exist_ok=True)
    wanted = set(options.search_only or OPTIMIZERS)
    names = [name for name in OPTIMIZERS if name in wanted or (name == MUON and OUR_MUON in wanted)]
    searches = {title: search(title, names, options.saved) for title in options.tasks}
    if options.search_only is not None:
        return print(searches)
    print_machine()
    sooner = report(searches, options.saved)
    if options.plot:
        plot(sooner, options.plot)


if __name__ == "__main__":
    main()
