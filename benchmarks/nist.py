"""`least_squares` and `standard_errors` on NIST's 27 nonlinear regressions, from both starts.

FOLDER has the `.dat` files of NIST's Statistical Reference Datasets. A fit is right when it reports
success and has 4 digits of every certified value. Errors are right with 3 digits.
"""

import argparse
import re
from pathlib import Path

import jax
import numpy as np
import scipy.optimize
from jax.numpy import arctan, cos, exp, pi, polyval, sin
from timing import print_machine, row, table

import gradtx


def rational(b, x):
    split = len(b) // 2 + 1
    return polyval(b[:split][::-1], x) / (1 + x * polyval(b[split:][::-1], x))


def enso(b, x):
    wave = lambda period, even, odd: (
        even * cos(2 * pi * x / period) + odd * sin(2 * pi * x / period)
    )
    return b[0] + wave(12, *b[1:3]) + wave(*b[3:6]) + wave(*b[6:])


def gauss(b, x):
    peak = lambda height, centre, width: height * exp(-(((x - centre) / width) ** 2))
    return b[0] * exp(-b[1] * x) + peak(*b[2:5]) + peak(*b[5:])


MODELS = {  # By the start of a file's name.
    "Bennett": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    ("BoxBOD", "Misra1a"): lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss": gauss,
    ("Hahn", "Kirby", "Thurber"): rational,
    "Lanczos": lambda b, x: exp(-x[:, None] * b[1::2]) @ b[::2],
    "MGH09": lambda b, x: b[0] * x * (x + b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, z: b[0] - b[1] * x * exp(-b[2] * z),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}


def read(path):
    """The residuals, both starts, the certified values and their deviations."""
    text = path.read_text()
    *starts, values, deviations = np.loadtxt(re.findall(r"^ +b\d+ =(.*)", text, re.M), unpack=True)
    y, *inputs = np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:], unpack=True)
    y = np.log(y) if path.stem == "Nelson" else y
    model = next(model for start, model in MODELS.items() if path.stem.startswith(start))
    return lambda b: model(b, *inputs) - y, starts, values, deviations


@jax.enable_x64()
def with_scipy(residuals, start):
    tight = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15)
    functions = {"fun": jax.jit(residuals), "jac": jax.jit(jax.jacfwd(residuals))}
    return scipy.optimize.least_squares(x0=start, **functions, **tight, max_nfev=10_000)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.dat"))
    print_machine()
    misses = {"gradtx": [], "gradtx's errors": [], "SciPy trf, tightened": []}
    for path in paths:
        residuals, starts, values, deviations = read(path)
        for number, start in enumerate(starts, 1):
            ours, theirs = gradtx.least_squares(residuals, start), with_scipy(residuals, start)
            errors = gradtx.standard_errors(residuals, ours.params)
            verdicts = (
                ours.success and np.allclose(ours.params, values, 1e-4, 0),
                np.allclose(errors, deviations, 1e-3, 0),
                theirs.success and np.allclose(theirs.x, values, 1e-4, 0),
            )
            for missed, is_right in zip(misses.values(), verdicts, strict=True):
                missed += [] if is_right else [f"{path.stem} from start {number}"]
    table(f"{2 * len(paths)} fits", "solver", "right", "missed")
    for solver, missed in misses.items():
        row(solver, 2 * len(paths) - len(missed), ", ".join(missed))
