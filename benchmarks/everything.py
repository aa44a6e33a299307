"""Every public optimizer, driver and diagnostic, through each interface, beside its best peer.

A cell gives the first call, a later call, and the memory that a later call adds at its peak. With a
peer, each is followed by its ratio to the peer's, so lower is better. Memory is read from Linux's
record of the process, so it covers the CPU only.
"""

import argparse
import re
import statistics
import subprocess
import sys

import jax
from interfaces import ANALYSES, OPTIMIZERS, SIZES, call_through, step_through
from timing import duration, peak_memory, print_machine, race, row, seconds, table


def cell(builders):
    """Each builder returns a function to time, gradtx's first."""
    runs = dict(enumerate(build() for build in builders))
    first = [seconds(run) for run in runs.values()]
    later = [seconds(run) for run in runs.values()]
    if len(runs) > 1 or later[0] < 0.5:
        later = list(race(runs, rounds=5 if later[0] < 0.5 else 1, turn=0.02).values())
    memory = [max(peak_memory(run), 1e6) for run in runs.values()]
    shown = (first, duration), (later, duration), (memory, lambda size: f"{size / 1e6:.0f} MB")
    return ", ".join(
        show(ours) + (f" ({ours / min(peers):.2f})" if peers else "")
        for (ours, *peers), show in shown
    )


def import_share():
    """How much importing gradtx adds to importing Optax, in new processes."""
    script = "from time import perf_counter as t; a = t(); import optax; b = t(); import gradtx; "
    command = sys.executable, "-c", script + "print((t() - b) / (b - a))"
    return statistics.median(float(subprocess.check_output(command)) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--names", default=".*", help="a regular expression")
    parser.add_argument("--interfaces", default=".*", help="likewise")
    options = parser.parse_args()
    print_machine()
    print(f"import gradtx adds {import_share():.0%} to import optax")
    jax.jit(jax.numpy.sin)(1.0)  # Or the first contestant would pay for starting the compiler.
    for size in options.sizes:
        for subjects, through in (OPTIMIZERS, step_through), (ANALYSES, call_through):
            interfaces = [name for name in through if re.fullmatch(options.interfaces, name)]
            table(size, "name", *interfaces)
            for name, (largest, *contestants) in subjects.items():
                fits = list(SIZES).index(size) <= list(SIZES).index(largest)
                if fits and re.fullmatch(options.names, name):
                    cells = (
                        cell([through[way](make, SIZES[size]) for make in contestants])
                        if way == "no jit" or name not in ("fit", "sweep")
                        else ""
                        for way in interfaces
                    )
                    row(name, *cells)
                    jax.clear_caches()


if __name__ == "__main__":
    main()
