"""From a question's marks to its estimate: the seed to use, and where that comes from."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from daer_core.data.frames import is_in
from daer_core.evidence import Evidence, column
from daer_core.formats import answers
from daer_core.methods.counterfactual import Counterfactual
from daer_core.methods.fusion import NO_ANSWER, pad_answers
from daer_core.nn.devices import Tensors, fetch_rows
from daer_core.requery.estimates import ANSWER, FUSED, MODEL, REPAIRED, USED, select_fused_marks

# Fusion takes a question's best-scored answers up to this many; its cost grows with the square.
MAX_FUSED_COUNT = 32


def fuse_marks(
    method: Counterfactual,
    evidence: Evidence,
    priors: Sequence[Tensors],
    marks: pd.DataFrame,
    repair: bool,
    outlier_scales: "pd.Series[float]",
) -> pd.DataFrame:
    """Return the estimate of each question, with the column to use as `seed`, and no outputs.

    `unrepaired_score` is the score that the question would have without repair.

    Args:
        method: The method that never saw these questions.
        evidence: The questions, with their response.
        priors: `method.predict_priors(evidence)`.
        marks: Their rows for an `Assessor`, scored where a question has several. A question with
            only experts' gets no row.
        repair: Whether a seed that nobody gave may replace the answers.
        outlier_scales: From `compute_outlier_scales`.
    """
    questions = evidence.questions
    # An answer with several marks counts once. The order must not depend on the files.
    given = select_fused_marks(marks).sort_values(["score", "version", "content"])
    given = given.drop_duplicates(["question", "version"]).groupby("question").head(MAX_FUSED_COUNT)
    rows = evidence.rows_of(given)
    seeds = pad_answers(rows, column(given, "seed").long(), len(evidence))
    scales = torch.tensor(
        [*given["annotator"].map(outlier_scales).fillna(1), 1.0], device=rows.device
    )
    positions = pad_answers(rows, torch.arange(len(given), device=rows.device), len(evidence))
    # The last scale serves the padding.
    decision, unrepaired = method.decide(
        priors, seeds, [seeds != NO_ANSWER], [repair, False], scales[positions]
    )

    chosen = positions.gather(1, decision.answer.clamp(min=0)[:, None])[:, 0]
    best = given.reset_index(drop=True).reindex(chosen.tolist()).set_axis(questions.index)
    counts = (seeds != NO_ANSWER).sum(1).cpu().numpy()
    is_kept = best["seed"] == decision.seed.cpu().numpy()
    conditions = np.array([best["by_model"].ne(False), ~is_kept, counts > 1])
    table = best[["version", "content"]].assign(
        question=questions["question"],
        seed_source=np.select(list(conditions), [MODEL, REPAIRED, FUSED], ANSWER),
        seed=decision.seed.cpu().numpy(),
        score=decision.score.cpu().numpy(),
        value=decision.value.cpu().numpy(),
        unrepaired_score=unrepaired.score.cpu().numpy(),
    )
    values = method.space.get_seed_values(evidence.response)
    values = fetch_rows(values, torch.arange(len(evidence)), decision.seed)
    used = method.space.describe_seeds(values, questions)
    used = used.mask(is_kept, best.reindex(columns=used.columns), axis=0)
    is_estimated = (counts > 0) | is_in(
        questions["question"], marks["question"][marks["state"] != answers.SEED]
    )
    return table.join(used.add_prefix(USED))[is_estimated]
