import io
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daer_core.errors import DaerError
from daer_core.planning.plan import NO_SEED, plan
from daer_core.planning.promise import Promise, StudyTooSmallError, describe_drift

GRID = np.linspace(0, 1, 401)


def simulate_study(rng, photos, seeds_per_photo=1):
    """A photo's seeds share a score s, and all add 100 with the chance 0.3 s^3."""
    scores = rng.random(photos)
    errors = 100.0 * (rng.random(photos) < 0.3 * scores**3)
    table = pd.DataFrame({"photo": range(photos), "score_m": scores, "additional_error": errors})
    return table.loc[table.index.repeat(seeds_per_photo)]


def compute_population_mae(threshold):
    return 7.5 * threshold**3


@given(st.lists(st.integers(0, 5), min_size=1, max_size=30), st.integers(0, 40))
def test_a_budget_is_spent_exactly_and_on_the_worst(scores, budget):
    worst_first = sorted(range(len(scores)), key=lambda row: -scores[row])
    result = plan(scores, budget=budget)
    assert set(np.flatnonzero(result.decisions == "requery")) == set(worst_first[:budget])


def test_questions_without_a_seed_come_first_and_wait_when_the_budget_is_spent():
    result = plan([5, NO_SEED, NO_SEED, NO_SEED], budget=2, out_of_tries=[True, True, False, True])
    assert result.decisions.tolist() == ["accept", "escalate", "requery", "deferred"]


@pytest.mark.parametrize("budget", ["-1", "0.1", "101%", "ten", ""])
def test_an_unclear_budget_is_refused(budget):
    with pytest.raises(DaerError, match="budget"):
        plan([1.0], budget=budget)


@pytest.mark.parametrize(("seeds_per_photo", "certified"), [(1, False), (8, False), (1, True)])
def test_the_promise_is_kept_without_rejecting_everything(seeds_per_photo, certified):
    rng, promise = np.random.default_rng(0), Promise(2.5, 0.9, certified, max_error=100)
    thresholds = np.array(
        [
            plan(
                GRID,
                promise=promise,
                calibration=simulate_study(rng, 4000 if certified else 1500, seeds_per_photo),
                method="m",
            ).threshold
            for _ in range(100)
        ]
    )
    assert (compute_population_mae(thresholds) <= 2.5).mean() >= (0.9 if certified else 0.85)
    oracle = (2.5 / 7.5) ** (1 / 3)
    assert thresholds.mean() >= (0.6 if certified else 0.85) * oracle


@pytest.mark.parametrize("certified", [False, True])
def test_a_refusal_asks_for_about_as_many_photos_as_it_takes(certified):
    small_study, promise = (
        simulate_study(np.random.default_rng(1), 60),
        Promise(2, 0.9, certified, 100),
    )
    with pytest.raises(StudyTooSmallError, match="60 photos is too small") as refusal:
        plan(GRID, promise=promise, calibration=small_study, method="m")
    copies = -(-refusal.value.more_photos // 60) + 1

    def repeat_study(copy_count):
        return pd.concat([small_study] * copy_count).assign(photo=range(60 * copy_count))

    assert plan(GRID, promise=promise, calibration=repeat_study(copies), method="m").threshold > 0
    with pytest.raises(StudyTooSmallError):
        plan(GRID, promise=promise, calibration=repeat_study(max(1, copies - 2)), method="m")


def test_a_target_that_no_seed_meets_asks_for_no_photos():
    study = pd.DataFrame({"score_m": GRID, "additional_error": 5.0})
    with pytest.raises(StudyTooSmallError, match="unlikely to help"):
        plan(GRID, promise=Promise(1), calibration=study, method="m")


@pytest.mark.parametrize("max_error", [None, 100])
@pytest.mark.parametrize("seeds_per_photo", [1, 200])
def test_six_photos_with_small_errors_are_refused_with_the_size_needed(max_error, seeds_per_photo):
    def plan_with_study(photo_count):
        errors = np.resize([0, 0.1, 0, 0.3, 0, 0.2], photo_count)
        study = pd.DataFrame({"photo": range(photo_count), "additional_error": errors})
        study = study.loc[study.index.repeat(seeds_per_photo)].assign(score_m=0.0)
        return plan([0.0], promise=Promise(1, max_error=max_error), calibration=study, method="m")

    with pytest.raises(StudyTooSmallError, match="rare errors of up to 100") as refusal:
        plan_with_study(6)
    required_count = 6 + refusal.value.more_photos
    # Fewer photos would miss errors of 100 on 1% of photos more than 10% of the time.
    assert np.log(0.1) / np.log(0.99) < required_count < 300
    assert plan_with_study(required_count).decisions.tolist() == ["accept"]
    with pytest.raises(StudyTooSmallError):
        plan_with_study(required_count - 12)


@pytest.mark.parametrize("max_error", [None, 100])
@pytest.mark.parametrize("seeds_per_photo", [1, 5])
@pytest.mark.parametrize("photo_count", [6, 30, 100, 300, 1000])
def test_rare_large_errors_keep_the_promise_or_get_a_refusal(
    photo_count, seeds_per_photo, max_error
):
    """Simulated errors have a mean of 0.4, plus 100 on 1.4% of the photos that score above 0.5.

    So accepting every seed gives an MAE of 1.1, against a target of 1.
    """
    rng, thresholds, trial_count = np.random.default_rng(0), [], 200
    for _ in range(trial_count):
        scores = rng.random(photo_count)
        is_large = (scores > 0.5) & (rng.random(photo_count) < 0.014)
        errors = np.where(is_large, 100, rng.exponential(0.4, photo_count))
        study = pd.DataFrame({"score_m": scores, "additional_error": errors})
        study = study.loc[study.index.repeat(seeds_per_photo)].reset_index(names="photo")
        with suppress(StudyTooSmallError):
            promise = Promise(1, max_error=max_error)
            thresholds.append(plan(GRID, promise=promise, calibration=study, method="m").threshold)
    population_maes = [0.4 + 0.014 * 99.6 * max(0, 1 - 0.5 / t) for t in thresholds]
    assert sum(mae > 1 for mae in population_maes) <= 0.1 * trial_count
    if photo_count == 1000:
        assert len(thresholds) >= 0.9 * trial_count


def test_a_target_above_the_largest_possible_error_needs_no_evidence():
    study = pd.DataFrame({"score_m": [0, 1], "additional_error": [0, 2]})
    result = plan([1], promise=Promise(5, max_error=5), calibration=study, method="m")
    assert result.decisions.tolist() == ["accept"]


def test_the_command_refuses_six_seeds_with_small_errors(daer, tmp_path):
    path = tmp_path / "t.csv"
    pd.DataFrame({"score_m": range(6), "additional_error": [0, 0.1] * 3}).to_csv(path, index=False)
    arguments = ("plan", path, "--target-mae", 1, "--calibration", path)
    status, out, err = daer(*arguments)
    assert (status, out) == (1, "")
    assert "give the largest possible error); it needs about" in err
    assert daer(*arguments, "--max-error", 1.5)[1].count("accept") == 6
    assert "must be above 0, not 0" in daer(*arguments, "--max-error", 0)[2]


def test_drift_needs_a_clear_gap():
    rng = np.random.default_rng(0)
    study = rng.exponential(1, 2000)
    assert describe_drift(rng.exponential(1.1, 50_000), 50_000, study, 2000) is None
    assert describe_drift(rng.exponential(4, 3), 3, study, 2000) is None
    assert "of its first answers score above" in describe_drift(
        rng.exponential(4, 200), 200, study, 2000
    )


def test_the_command_prints_the_table_with_decisions(daer, tmp_path):
    (tmp_path / "t.csv").write_text("note;Score Mine\n=1+1;0,5\nb;7\nc;1\n")
    _, out, err = daer("plan", tmp_path / "t.csv", "--budget", "34%")
    assert out == 'note,Score Mine,decision\n\'=1+1,"0,5",accept\nb,7,requery\nc,1,accept\n'
    assert "1 reviews for 3 questions" in err


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_the_command_reads_one_of_daer_s_own_plans(daer, tmp_path, suffix):
    own_plan = pd.DataFrame(
        {
            "question": ["q1", "q2", "q3", "q4"],
            "score": [1.0, None, 9.0, 3.0],
            "decision": ["requery", "deferred", "accept", "accept"],
            "additional_error": [None, None, 2.0, None],
        }
    )
    path = tmp_path / f"plan{suffix}"
    (own_plan.to_csv if suffix == ".csv" else own_plan.to_parquet)(path, index=False)
    _, out, err = daer("plan", path, "--budget", 2)
    table = pd.read_csv(io.StringIO(out))
    assert table["decision"].tolist() == ["accept", "requery", "requery", "accept"]
    assert sorted(table.columns) == sorted(own_plan.columns)
    assert "Expected MAE: 4.33 without the plan; 2 with it" in err


def test_a_named_score_outranks_a_bare_one_and_must_not_be_blank(daer, tmp_path):
    (tmp_path / "t.csv").write_text("score,score_m\n9,1\n1,9\n")
    assert daer("plan", tmp_path / "t.csv", "--budget", 1)[1].endswith("1,9,requery\n")
    (tmp_path / "t.csv").write_text("score,score_m\n9,1\n1,\n")
    assert "row 3: score_m is missing" in daer("plan", tmp_path / "t.csv", "--budget", 1)[2]
    assert "High scores are rejected" in " ".join(daer("plan", "--help")[1].split())


def test_the_command_plans_for_a_target_from_a_workspace_s_tables(daer, built_workspace):
    scores, calibration = (
        built_workspace / f"reports/scene/{n}.parquet" for n in ("scores", "calibration")
    )
    _, out, _ = daer("plan", calibration, "--target-mae", 4, "--calibration", calibration)
    table = pd.read_csv(io.StringIO(out))
    assert table["additional_error"][table["decision"] == "accept"].mean() <= 4
    assert (
        "repeats the question"
        in daer("plan", scores, "--target-mae", 4, "--calibration", scores)[2]
    )
    assert "either --budget or --target-mae" in daer("plan", scores)[2]
    refusal = daer(
        "plan", calibration, "--target-mae", 4, "--calibration", calibration, "--certified"
    )
    assert "too small to promise a certified MAE" in refusal[2]
