"""How often an audit raises its alarm, for the study's crowd and for a simulated careless one."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks._careless import iterate_folds
from benchmarks._workspaces import StoredTask
from daer_core.evidence import column
from daer_core.formats.score_tables import ERROR
from daer_core.formats.writers import format_markdown_table
from daer_core.planning.audit import compute_distance_limit, evaluate_audit
from daer_core.planning.plan import plan
from daer_core.planning.promise import Promise
from daer_core.requery.policy import ReviewPolicy

_TARGETS, _SIZES = (0.5, 1, 1.5), (50, 100, 200, 500, 1000, 2000)


def main(
    workspace: Path, carelessness: float = 0.8, repair: bool = True, trials: int = 200
) -> None:
    """Audited questions are drawn from the accepted ones, each as if on a photo of its own."""
    stored = StoredTask(workspace, "viewpoint")
    params, max_loss = stored.task.task_params.plan, stored.task.info.max_loss
    params = params.model_copy(update={"repair": repair})
    policy = ReviewPolicy(params, stored.load_asset("policies").planning, max_loss, False)
    careless = _replay_careless(stored, carelessness, repair)
    rng, rows = np.random.default_rng(0), []
    for target in _TARGETS:
        promise = Promise(target, params.confidence, False, max_loss)
        study_plan = plan(policy.study_scores, promise=promise, calibration=policy.calibration)
        threshold = study_plan.threshold or 0
        study = policy.first_round[policy.study_scores <= threshold]
        limit = compute_distance_limit(study, target)
        assert limit is not None
        at_limit = study[["distance", ERROR]] * limit / study["distance"].mean()
        crowds = {
            "The study's, scaled to the limit": at_limit,
            "Careless": careless[careless["score"] <= threshold],
            "The study's, scaled to twice the limit": 2 * at_limit,
        }
        for name, accepted in crowds.items():
            alarms = []
            for sample in rng.choice(accepted["distance"], (trials, _SIZES[-1])):
                looks = (
                    evaluate_audit(sample[:n], np.arange(n), max_loss, params.confidence, limit)
                    for n in _SIZES
                )
                alarms.append(np.maximum.accumulate([look.contradicts_target for look in looks]))
            means = accepted[ERROR].mean(), accepted["distance"].mean(), limit
            shares = (f"{share:.0%}" for share in np.mean(alarms, axis=0))
            accepted_share = f"{len(accepted) / len(careless):.0%}"
            rows.append([target, name, accepted_share, *(f"{m:.2f}" for m in means), *shares])
    header = ["Target MAE", "Crowd", "Accepted", "MAE", "Distance", "Limit", *map(str, _SIZES)]
    print(format_markdown_table(header, rows))


def _replay_careless(stored: StoredTask, carelessness: float, repair: bool) -> pd.DataFrame:
    tables = []
    for method, lesson in iterate_folds(stored, carelessness):
        answers, rows = column(lesson.seeds, ["careless_seed"]), range(len(lesson.seeds))
        priors = method.predict_priors(lesson.evidence.drop_labels())
        [decision] = method.decide(priors, answers, [answers >= 0], [repair])
        outputs = lesson.evidence.response["prediction"]
        ends = outputs[rows, decision.seed], outputs[rows, column(lesson.questions, "gold")]
        errors = lesson.compute_additional_errors()[rows, decision.seed]
        distances = stored.task.compute_distances(*ends)
        tables.append(pd.DataFrame({"distance": distances, ERROR: errors, "score": decision.score}))
    return pd.concat(tables)
