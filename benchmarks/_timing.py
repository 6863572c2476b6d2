"""Timing a function beside its baseline."""

import statistics
import time
from collections.abc import Callable


def measure_seconds(
    function: Callable[[], object], repeat_count: int = 5, warm_up: bool = True
) -> float:
    """Return the median time of `function`. On a GPU, it must end by copying to the CPU."""
    if warm_up:
        function()
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def print_speed_up(baseline_seconds: float, daer_seconds: float) -> None:
    print(f"baseline {baseline_seconds * 1000:,.1f} ms\ndaer {daer_seconds * 1000:,.2f} ms")
    print(f"ratio {baseline_seconds / daer_seconds:.1f}")
