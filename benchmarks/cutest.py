"""Problems solved, false successes and warm time on CUTEst, in float64, as sif2jax defines it.

A run solves a problem when it ends within 1e-6 * |lowest| + 1e-9 of the lowest known value: that
in the --lowest table (columns: problem, lowest_value), or else the lowest that this run saw. A
success is false when SciPy, started from the point, lowers the loss by more than that margin.
"""

import argparse
import csv
import warnings

import jax
import numpy as np
from cutest_problems import load
from solvers import SOLVERS
from timing import print_machine, race, row, seconds, table

SUITES = {
    "small": ("unconstrained", 1, 200, "trust-exact optax-lbfgs optimistix"),
    "large": ("unconstrained", 1000, 5000, "l-bfgs-b"),
    "bounded": ("bounded", 1, 5000, "l-bfgs-b"),
}


def margin(value):
    return 1e-6 * abs(value) + 1e-9


def run_problem(problem, bounded, names, checker, rng):
    """For each solver: its loss from each start, whether a success was false, and its times."""
    loss = jax.jit(lambda x: problem.objective(x, problem.args))
    start = np.asarray(problem.y0, float)
    moved = start * (1 + 0.03 * rng.normal(size=start.shape))
    extra = {"bounds": tuple(np.asarray(b, float) for b in problem.bounds)} if bounded else {}
    solvers = {name: SOLVERS[name](loss, **extra) for name in {*names, checker}}
    ends, results = {name: [] for name in names}, {}

    def timed(name, x):
        return seconds(lambda: ends[name].append(solvers[name](x)) or ends[name])

    # Before any check, which would compile the checker.
    times = {name: [timed(name, x) for x in (moved, start)] for name in names}
    for name, (first, warm) in times.items():
        values = [np.nan_to_num(float(loss(point)), nan=np.inf) for point, _ in ends[name][::-1]]
        (point, success), value = ends[name][1], values[0]
        false = bool(
            success
            and (np.isinf(value) or loss(solvers[checker](point)[0]) < value - margin(value))
        )
        results[name] = {"first": first, "time": warm, "values": values, "false": false}
    quick = [name for name in names if results[name]["time"] < 0.05]
    runs = {name: lambda name=name: solvers[name](start) for name in quick}
    for name, time in race(runs, rounds=3, turn=0.005).items():
        results[name]["time"] = time
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="small")
    parser.add_argument("--lowest", help="CSV of problems and their lowest known values")
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS)
    parser.add_argument("--problems", nargs="+")
    parser.add_argument("--every", type=int, default=1, help="take every n-th problem")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print_machine()

    kind, least, most, peers = SUITES[options.suite]
    names, lowest = options.solvers or ["gradtx", *peers.split()], {}
    problems = load(f"{kind}_minimisation")
    if options.lowest:
        with open(options.lowest) as file:
            lowest = {r["problem"]: float(r["lowest_value"]) for r in csv.DictReader(file)}
    sized = (name for name, p in problems.items() if least <= np.size(p.y0) <= most)
    records = []
    for name in options.problems or sorted(lowest or sized)[:: options.every]:
        results = run_problem(
            problems[name], kind == "bounded", names, peers.split()[0], np.random.default_rng(0)
        )
        for index in 0, 1:
            best = lowest.get(name, min(r["values"][index] for r in results.values()))
            for r in results.values():
                r.setdefault("solved", []).append(r["values"][index] <= best + margin(best))
        records.append(results)
        notes = (
            f"{solver} {r['values'][0]:.8g} {r['time'] * 1e3:.3g}ms"
            + " unsolved" * (not r["solved"][0])
            + " FALSE" * r["false"]
            for solver, r in results.items()
        )
        print(name, *notes, sep=" | ", flush=True)
        jax.clear_caches()
    summarize(records, names)


def summarize(records, names):
    def ratio(others, key):
        """Geometric mean of the first solver's time over that of the fastest other that solved."""
        ratios = []
        for results in records:
            times = [results[name][key] for name in others if results[name]["solved"][0]]
            if times and results[names[0]]["solved"][0]:
                ratios.append(results[names[0]][key] / min(times))
        return f"{np.exp(np.log(ratios).mean()):.2f}"

    columns = "solved", "from moved starts", "false successes", "warm", "first call"
    table(f"{len(records)} problems. Times are {names[0]}'s over the solver's.", "solver", *columns)
    for name in names:
        solved = np.sum([results[name]["solved"] for results in records], axis=0)
        false = sum(results[name]["false"] for results in records)
        row(name, *solved, false, ratio([name], "time"), ratio([name], "first"))
    if len(names) > 2:
        row("fastest on each problem", "", "", "", ratio(names[1:], "time"), "")


if __name__ == "__main__":
    main()
