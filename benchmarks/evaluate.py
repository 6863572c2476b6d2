"""The AMAE of 10 million seeds, against numpy.argsort of their scores. Lower is better here."""

import numpy as np

from benchmarks._timing import measure_seconds
from daer_core import amae


def main(seeds: int = 10_000_000, ties: bool = False) -> None:
    rng = np.random.default_rng(0)
    scores = rng.random(seeds).round(3) if ties else rng.random(seeds)
    errors = rng.exponential(20, seeds) * (rng.random(seeds) < scores / 2)
    argsort_seconds, amae_seconds = (
        measure_seconds(lambda: np.argsort(scores)),
        measure_seconds(lambda: amae(errors, scores)),
    )
    print(f"argsort {argsort_seconds * 1000:.0f} ms\namae {amae_seconds * 1000:.0f} ms")
    print(f"ratio {amae_seconds / argsort_seconds:.2f}")
