"""A run of `fit` that saves itself. `python -m tests.saved_fits FOLDER` waits to be killed."""

import sys
import time

import jax
import numpy as np
from flax import nnx

import gradtx as gx

X = np.float32(np.random.default_rng(0).normal(2, size=(32, 3)))
Y = X @ np.float32([1, -2, 0.5])


class Network(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.linear = nnx.Linear(3, 1, rngs=rngs)

    def __call__(self, x):
        return self.linear(self.dropout(self.norm(x)))[:, 0]


def loss_of(model, x, y):
    return ((model(x) - y) ** 2).mean()


def arrays(model):
    return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))


def train(folder, callback=None):
    tx = gx.in_8bit(gx.schedule_free_adamw(0.05, 4))
    options = {"batch_size": 12, "steps": 30, "held_out": (X, Y), "save_every": 4}
    options |= {"checkpoint": folder, "callback": callback, "progress": False}
    return gx.fit(loss_of, Network(nnx.Rngs(0)), (X, Y), tx, **options)


def report(so_far):
    print("step", so_far.steps, flush=True)
    time.sleep(60 * (so_far.steps == 18))


if __name__ == "__main__":
    train(sys.argv[1], report)
