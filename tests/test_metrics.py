import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daer_core.errors import DaerError
from daer_core.evaluation import metrics
from daer_core.evaluation.bootstrap import Resamples
from daer_core.evaluation.comparison import Comparison

error_strategy = st.just(0.0) | st.floats(0, 180)
seeds_strategy = st.lists(st.tuples(error_strategy, st.integers(0, 4)), min_size=1, max_size=30)


def compute_equation_3(ordered):
    return np.mean([np.mean(ordered[:k]) for k in range(1, len(ordered) + 1)])


def test_worked_example():
    # Accepted in the order 0, 4, 2, 10, the running means are 0, 2, 2 and 4.
    assert metrics.amae([10, 0, 2, 4], [0.9, 0.1, 0.5, 0.3]) == 2


@given(st.lists(st.tuples(error_strategy, st.integers(0, 2)), min_size=1, max_size=6))
def test_ties_give_the_mean_over_every_order_that_they_allow(seeds):
    allowed_orders = [
        [error for error, _ in order]
        for order in itertools.permutations(seeds)
        if [score for _, score in order] == sorted(score for _, score in seeds)
    ]
    expected = np.mean([compute_equation_3(order) for order in allowed_orders])
    assert metrics.amae(*zip(*seeds, strict=True)) == pytest.approx(expected)


@given(seeds_strategy, st.randoms(use_true_random=False))
def test_row_order_changes_no_bit(seeds, rng):
    shuffled = rng.sample(seeds, len(seeds))
    assert metrics.amae(*zip(*seeds, strict=True)) == metrics.amae(*zip(*shuffled, strict=True))


@given(seeds_strategy)
def test_no_score_beats_the_oracle(seeds):
    error, score = zip(*seeds, strict=True)
    assert metrics.amae(error, error) <= metrics.amae(error, score) + 1e-9


def test_share_rejected_takes_the_widest_coverage_that_meets_the_target():
    # The curve is 0, 2, 1.33, 1, 2.8: it passes the target and comes back.
    assert metrics.share_rejected([0, 4, 0, 0, 10], range(5), 1) == pytest.approx(0.2)
    assert metrics.share_rejected([5, 5], [0, 1], 1) == 1


@pytest.mark.parametrize(
    ("error", "score"),
    [([], []), ([-1], [0]), ([np.nan], [0]), ([np.inf], [0]), ([1], [np.nan]), ([1, 2], [0])],
)
def test_bad_input_is_refused(error, score):
    with pytest.raises(DaerError):
        metrics.amae(error, score)


@given(seeds_strategy)
def test_a_resample_is_the_amae_of_repeated_photos(seeds):
    error, score = (np.array(values, float) for values in zip(*seeds, strict=True))
    resamples = Resamples.from_photos(np.arange(len(seeds)) // 2, draw_count=5)
    repeats = resamples.counts[resamples.unit_of_row].T.astype(int)
    expected = [metrics.amae(error.repeat(times), score.repeat(times)) for times in repeats]
    assert resamples.compute_amae(error, score) == pytest.approx(expected)


def test_the_slices_of_a_very_large_table_keep_the_area():
    rng = np.random.default_rng(0)
    score = rng.random(40_000)
    error = rng.exponential(score)
    resamples = Resamples.from_photos(np.arange(len(score)), draw_count=2)
    repeats = resamples.counts[resamples.unit_of_row].T.astype(int)
    expected = [metrics.amae(error.repeat(times), score.repeat(times)) for times in repeats]
    assert resamples.compute_amae(error, score) == pytest.approx(expected, rel=1e-4)


def test_intervals_treat_a_photo_as_one_piece_of_evidence():
    rng = np.random.default_rng(0)
    once = pd.DataFrame({"photo": range(200), "additional_error": rng.exponential(1, 200)})
    once["score_random"] = 0.0
    low, high = Comparison(once).summarize_methods()["random"]["interval"]
    assert high - low == pytest.approx(2 * 1.96 * once["additional_error"].sem(), rel=0.15)
    copied = Comparison(pd.concat([once] * 9)).summarize_methods()["random"]["interval"]
    assert copied == pytest.approx([low, high])


def test_a_baseline_counts_once_however_many_rejectors_share_its_run():
    runs = [
        pd.DataFrame({"run": f"{seeder}/{rejector}", "photo": ["a", "b"]}).assign(
            additional_error=[0, 4 + 8 * seeder], score_baseline=[0, 1], score_daer=[rejector, 2]
        )
        for seeder in range(2)
        for rejector in range(2)
    ]
    summary = Comparison(pd.concat(runs)).summarize_methods()
    assert (summary["baseline"]["amae"], summary["baseline"]["se"]) == (2, pytest.approx(1))
    assert (summary["baseline"]["runs"], summary["daer"]["runs"]) == (2, 4)
    assert summary["daer"]["versus"]["baseline"]["difference"] == {"value": 0, "interval": [0, 0]}


def test_metrics_and_planning_import_no_torch():
    code = "import sys, daer_core.evaluation.comparison, daer_core.planning.plan; "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)
