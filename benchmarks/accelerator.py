"""The race to AdamW's held-out loss on a transformer of 25 million weights, and elementwise steps.

It is sized for one GPU, and `--small` for a CPU. The model computes in bfloat16. Each optimizer has
its default decay rates, or 0.9 and 0.95 for AdamW, a weight decay of 0.1, and one seed. Its rate
walks downhill by factors of two, at AdamW's length or at half of it for the others.
"""

import argparse
import functools

import first_order
import jax
import jax.numpy as jnp
import numpy as np
import tasks
from time_to_target import ADAMW, MUON, OPTIMIZERS, steps_needed, trainer_of
from timing import duration, print_machine, row, seconds, table

SETTINGS = {ADAMW: {"b2": 0.95}, MUON: {"hidden_only": True}}


def best_rate(loss_at, rate):
    while (best := min([rate, 2 * rate, rate / 2], key=loss_at)) != rate:
        rate = best
    return rate


class Contestant:
    def __init__(self, task, name):
        run, self._final_loss = trainer_of(task, name)
        self._run = functools.partial(run, seed=0, weight_decay=0.1, **SETTINGS.get(name, {}))
        self.compiling = seconds(lambda: self._run(1, rate=0.0))
        self.loss = functools.cache(self._loss)

    def _loss(self, rate, steps):
        return self._final_loss(self._run(steps, rate=rate))

    def seconds(self, rate, steps):
        return seconds(lambda: self._run(steps, rate=rate)) if np.isfinite(steps) else np.inf


def race(task, rate):
    table("Time to AdamW's loss", "optimizer", "rate", "steps", "a step", "sooner", "compiling")
    for name in OPTIMIZERS:
        contestant, steps = Contestant(task, name), task.steps // (1 if name == ADAMW else 2)
        rate = best_rate(functools.partial(contestant.loss, steps=steps), rate)
        if name == ADAMW:
            target = contestant.loss(rate, steps=steps)
            elapsed = baseline = contestant.seconds(rate, steps)
        else:
            loss_at = lambda steps: contestant.loss(rate, steps=steps)  # noqa: B023
            steps = steps_needed(loss_at, steps, target, 2 * task.steps)
            elapsed = contestant.seconds(rate, steps)
        sooner, compiling = f"{baseline / elapsed:.2f}", duration(contestant.compiling)
        row(name, f"{rate:g}", steps, duration(elapsed / steps), sooner, compiling)
    print(f"\nThe target was {target:.4f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    small = parser.parse_args().small
    print_machine()
    if small:
        model, sizes = tasks.ScannedTransformer(32, 1), (16, 16, 200)
    else:
        model, sizes = tasks.ScannedTransformer(512, 8, 8, jnp.bfloat16), (64, 256, 800)
    text = tasks.source_text("[a-z]*.py" if small else "**/*.py")
    weights = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, sizes[1]), int))
    print(f"{sum(x.size for x in jax.tree.leaves(weights)):,} weights, {len(text):,} characters")
    race(tasks.next_character(model, text, *sizes, "head"), 0.01 if small else 0.002)
    first_order.report("tiny" if small else "huge", ["adamw", "lion", "adafactor", "clip+adamw"])


if __name__ == "__main__":
    main()
