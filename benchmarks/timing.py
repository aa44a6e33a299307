"""Timing for a noisy machine: contestants take turns, and each figure is a median."""

import ctypes
import os
import platform
import re
import statistics
import time
from pathlib import Path

import jax


def seconds(fn, calls=1):
    """Mean time of `calls` calls, waiting for the last result."""
    start = time.perf_counter()
    for _ in range(calls):
        result = fn()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def race(contestants, rounds=9, turn=0.05):
    """Median warm time of each function in a dict, alternating in turns of about `turn` seconds."""
    calls = {}
    for name, fn in contestants.items():
        seconds(fn)
        calls[name] = max(1, round(turn / seconds(fn)))
    times = {name: [] for name in contestants}
    for turn_number in range(rounds):
        for name, fn in list(contestants.items())[:: -1 if turn_number % 2 else 1]:
            times[name].append(seconds(fn, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def race_cold(contestants, rounds=3):
    """Median time of each function's first call, with JAX's caches cleared before it."""
    times = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, fn in contestants.items():
            jax.clear_caches()
            times[name].append(seconds(fn))
    return {name: statistics.median(values) for name, values in times.items()}


def peak_memory(fn):
    """The most bytes that a call adds to this process. It needs Linux and glibc."""
    kilobytes = lambda key: int(
        re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    )
    ctypes.CDLL(None).malloc_trim(0)  # Or freed memory would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = kilobytes("VmRSS")
    jax.block_until_ready(fn())
    return 1024 * (kilobytes("VmHWM") - before)


def duration(value):
    for unit, size in ("s", 1), ("ms", 1e-3):
        if value >= size:
            return f"{value / size:.3g} {unit}"
    return f"{value * 1e6:.3g} µs"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def print_machine():
    device = jax.devices()[0].device_kind
    print(f"{device}, {os.cpu_count()} {platform.machine()} cores, jax {jax.__version__}")
