"""How often a solver's status is untrue, on seeded problems with known answers.

A success is false if the problem has no minimum, or if SciPy in float64 lowers the loss from that
point by more than its noise. A failure is false if the point has the known answer's loss.
"""

import argparse
import collections
import warnings

import numpy as np
from generated_problems import FAMILIES, instance, judged, with_gradtx, with_scipy
from timing import print_machine, row, table

KINDS = "false success", "false failure", "missed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=60, help="for each family and dtype")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--alone", action="store_true", help="list gradtx's faults, with no peer")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_machine()
    solvers = {"gradtx": with_gradtx} | ({} if options.alone else {"SciPy": with_scipy})
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    table(
        f"False successes, false failures and missed minima, of {2 * len(seeds)}",
        "family",
        *solvers,
    )
    totals = {solver: collections.Counter() for solver in solvers}
    for name in options.families:
        counts = {solver: collections.Counter() for solver in solvers}
        for dtype, seed in ((dtype, seed) for dtype in (np.float32, np.float64) for seed in seeds):
            made = instance(name, seed, dtype)
            for solver, solve in solvers.items():
                verdict = judged(name, made, *solve(name, made, made.start))
                counts[solver][verdict] += 1
                totals[solver][verdict] += 1
                if options.alone and verdict in KINDS[:2]:
                    print(f"  {name}, {dtype.__name__}, seed {seed}: {verdict}")
        row(name, *(", ".join(str(x[kind]) for kind in KINDS) for x in counts.values()))
    total = f"all {totals['gradtx'].total():,}"
    row(total, *(", ".join(str(x[kind]) for kind in KINDS) for x in totals.values()))


if __name__ == "__main__":
    main()
