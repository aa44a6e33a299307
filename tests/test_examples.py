"""The examples run, and show what they say they show."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def numbers(example, pattern, *options):
    script = Path(__file__).parent.parent / "examples" / example
    printed = subprocess.check_output([sys.executable, script, *options], text=True, timeout=400)
    return [float(x) for x in re.findall(pattern, printed)]


def test_mnist():
    ours, theirs = numbers("mnist.py", r"accuracy ([\d.]+)%", "--epochs=2")
    assert ours > 85 and theirs > 85


def test_bfgs_improves_on_adam():
    after_adam, after_bfgs = numbers("poisson.py", r"error (\S+)")
    assert after_bfgs < after_adam / 30


def test_gradients_tune_as_well_as_a_sweep():
    one_penalty, twenty, swept_rate, learned_rate = numbers(
        "model_selection.py", r"validation (\S+),"
    )
    assert twenty < one_penalty and learned_rate < 1.02 * swept_rate


def test_two_processes_agree_with_one():
    two, one = (numbers("two_processes.py", r"loss: (\S+)", f"--processes={n}") for n in (2, 1))
    assert two == pytest.approx(one, 1e-3) and two[0] < 0.5
