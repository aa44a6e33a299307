"""The CUTEst problems of up to 100 variables in sif2jax that have constraints, or are equations.

A constrained problem is solved at a violation below 1e-6 and a loss within 1e-5 * max(1, |best|)
of the best that any solver reached so. A best below -1e20 shows that there is no minimum to solve
for. A success is false at a larger violation, or if SLSQP lowers the loss from there by that
margin. A square system is solved when no equation exceeds 1e-7, and a success is false above 1e-6
of the largest at the start, or of 1. Bounds on it are ignored, since the peers take none. SciPy is
stopped after 20 seconds. Records go to FOLDER, so that a run resumes.
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize
from cutest_problems import load
from jax.flatten_util import ravel_pytree
from timing import print_machine, row, seconds, table

import gradtx


class Problem:
    def __init__(self, source):
        # Its loss is 235 unrolled terms, whose Hessian takes over ten minutes to compile.
        self.has_hessian = source.name != "HS105"
        self.start = np.asarray(source.y0, float)
        self.loss = jax.jit(lambda x: source.objective(x, source.args))
        self.equal, self.above = (
            jax.jit(lambda x, at=at: 1.0 * ravel_pytree(source.constraint(x)[at])[0])
            for at in (0, 1)
        )
        self.sizes = [jax.eval_shape(fn, self.start).size for fn in (self.equal, self.above)]
        self.bounds = source.bounds and tuple(np.asarray(side, float) for side in source.bounds)

    def violation(self, x):
        outside = (self.bounds[0] - x, x - self.bounds[1]) if self.bounds else ()
        return np.concatenate([abs(self.equal(x)), -self.above(x), *outside, [0]]).max()


def on_host(fn):
    fn = jax.jit(fn)
    return lambda *args: np.asarray(fn(*args))


def with_minimize(problem):
    kinds = gradtx.equal_zero(problem.equal), gradtx.non_negative(problem.above)
    constraints = [kind for kind, size in zip(kinds, problem.sizes, strict=True) if size]
    options = {"bounds": problem.bounds, "constraints": constraints}
    if not problem.has_hessian:
        return lambda start: (start, False)
    return lambda start: gradtx.minimize(problem.loss, start, **options)[:3:2]


def with_scipy(problem, method, **options):
    is_newtons, constraints = method == "trust-constr", []
    for fn, size, upper in zip(
        (problem.equal, problem.above), problem.sizes, (0, np.inf), strict=True
    ):
        weighted = lambda x, weights, fn=fn: fn(x) @ weights
        extra = {"hess": on_host(jax.hessian(weighted))} if is_newtons else {}
        both = on_host(fn), 0, upper, on_host(jax.jacfwd(fn))
        constraints += [scipy.optimize.NonlinearConstraint(*both, **extra)] * bool(size)
    settings = {
        "fun": on_host(problem.loss),
        "jac": on_host(jax.grad(problem.loss)),
        "hess": on_host(jax.hessian(problem.loss)) if is_newtons else None,
        "bounds": problem.bounds and scipy.optimize.Bounds(*problem.bounds),
        "constraints": constraints,
        "options": options | ({"sparse_jacobian": sum(problem.sizes) > 500} if is_newtons else {}),
    }

    def solve(start):
        # With so many constraints, its first step takes minutes.
        if is_newtons and (sum(problem.sizes) > 10_000 or not problem.has_hessian):
            return start, False
        deadline = time.perf_counter() + 20

        def watch(intermediate_result):
            if time.perf_counter() > deadline:
                raise StopIteration

        try:
            result = scipy.optimize.minimize(x0=start, method=method, callback=watch, **settings)
        except (ValueError, np.linalg.LinAlgError):  # It met a NaN.
            return start, False
        return result.x, result.success

    return solve


def with_hybr(problem):
    fn, jacobian = on_host(problem.equal), on_host(jax.jacfwd(problem.equal))

    def solve(start):
        result = scipy.optimize.root(fn, start, jac=jacobian, tol=1e-12, options={"maxfev": 5000})
        return result.x, result.success

    return solve


def with_optimistix(problem):
    def solve(start):
        fn, solver = lambda x, _: problem.equal(x), optimistix.Newton(rtol=1e-10, atol=1e-10)
        found = optimistix.root_find(fn, solver, jnp.asarray(start), max_steps=2000, throw=False)
        return found.value, found.result == optimistix.RESULTS.successful

    return jax.jit(solve)


SOLVERS = {
    "constrained": {
        "gradtx": with_minimize,
        "SLSQP": lambda problem: with_scipy(problem, "SLSQP", ftol=1e-10, maxiter=2000),
        "trust-constr": lambda problem: with_scipy(
            problem, "trust-constr", gtol=1e-10, maxiter=1000
        ),
    },
    "equations": {
        "gradtx": lambda problem: lambda start: gradtx.root(problem.equal, start)[:3:2],
        "hybr": with_hybr,
        "Optimistix": with_optimistix,
    },
}


def margin(value):
    return 1e-5 * max(1, abs(value))


def record(problem, solve, suite, is_timed):
    ends = []
    run = lambda: ends.append(solve(problem.start)) or ends[-1]
    best = min(seconds(run) for _ in range(4 if is_timed else 1))
    point, success = np.asarray(ends[0][0]), bool(ends[0][1])
    if suite == "equations":
        value, violation = 0.0, float(abs(problem.equal(point)).max())
        is_feasible = violation <= 1e-7
        is_false = not violation <= 1e-6 * max(1, abs(problem.equal(problem.start)).max())
    else:
        value, is_feasible = float(problem.loss(point)), problem.violation(point) <= 1e-6
        better = with_scipy(problem, "SLSQP", ftol=1e-12)(point)[0] if success else point
        is_lower = problem.loss(better) < value - margin(value)
        is_false = not is_feasible or (is_lower and problem.violation(better) <= 1e-8)
    return {
        "value": value if is_feasible and np.isfinite(value) else np.inf,
        "success": success,
        "false": bool(success and is_false),
        "time": best,
    }


def problems(suite):
    if suite == "equations":
        sources = load("nonlinear_equations")
    else:
        sources = load("constrained_minimisation") | load(
            "constrained_quadratic", "quadratic_problems"
        )
    for name, source in sorted(sources.items()):
        if np.size(source.y0) <= 100:
            problem = Problem(source)
            if (
                problem.sizes == [len(problem.start), 0]
                if suite == "equations"
                else any(problem.sizes)
            ):
                yield name, problem


def summarize(records, is_timed):
    solvers = list(next(iter(records.values())))
    for results in records.values():
        best = min(result["value"] for result in results.values())
        for result in results.values():
            result["solved"] = abs(best) < 1e20 and result["value"] <= best + margin(best)

    def sooner(peers):
        """The geometric mean of the faster peer's time over gradtx's, where both solve."""
        ratios = [
            min(times) / results["gradtx"]["time"]
            for results in records.values()
            if results["gradtx"]["solved"]
            and (times := [results[peer]["time"] for peer in peers if results[peer]["solved"]])
        ]
        return f"{np.exp(np.log(ratios).mean()):.2f}" if is_timed else ""

    columns = "solved", "and said so", "false successes", "gradtx is sooner by"
    table(f"{len(records)} problems", "solver", *columns)
    for solver in solvers:
        own = [results[solver] for results in records.values()]
        counts = np.sum([(x["solved"], x["solved"] and x["success"], x["false"]) for x in own], 0)
        row(solver, *counts, sooner([solver]))
    row("the faster peer", "", "", "", sooner(solvers[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--suite", choices=SOLVERS, default="constrained")
    parser.add_argument("--time", type=int, metavar="N", help="jit and time every n-th problem")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    print_machine()
    options.folder.mkdir(parents=True, exist_ok=True)
    records, is_timed = {}, bool(options.time)
    for name, problem in list(problems(options.suite))[:: options.time]:
        for solver, build in SOLVERS[options.suite].items():
            path = options.folder / f"{name}.{solver}{'.timed' * is_timed}.json"
            if not path.exists():
                solve = (
                    jax.jit(build(problem)) if is_timed and solver == "gradtx" else build(problem)
                )
                path.write_text(json.dumps(record(problem, solve, options.suite, is_timed)))
            records.setdefault(name, {})[solver] = json.loads(path.read_text())
    summarize(records, is_timed)


if __name__ == "__main__":
    main()
