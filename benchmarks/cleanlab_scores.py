"""cleanlab's label quality scores on scenes, from the probabilities of daer's gold priors.

It needs `pip install cleanlab`.
"""

from pathlib import Path

import pandas as pd
import torch

from assets.counterfactual import load_methods
from benchmarks._workspaces import StoredTask
from daer_core import Comparison
from daer_core.formats.writers import format_markdown_table
from daer_core.report.result_table import format_estimate
from daer_core.study.runs import split_by_fold

_METHODS = ("self_confidence", "normalized_margin", "confidence_weighted_entropy")


def main(workspace: Path) -> None:
    from cleanlab.rank import get_label_quality_scores

    stored = StoredTask(workspace, "scene")
    lesson, tables = stored.load_lesson(), []
    methods = load_methods(stored.task, *map(stored.load_asset, ("beliefs", "counterfactual")))
    for fold, method in methods.items():
        scored = split_by_fold(lesson, fold)[1]
        priors = method.predict_priors(scored.evidence.anonymize_photos())
        gold = torch.stack([prior["gold"].exp() for prior in priors]).mean(0)
        rows, seeds = scored.evidence.rows_of(scored.seeds), scored.seeds["seed"].to_numpy()
        table = scored.seeds.assign(
            photo=scored.questions["photo"].to_numpy()[rows],
            run=scored.seeds["seeder"],
            additional_error=scored.get_seed_errors(),
            score_counterfactual=method.score(scored.evidence, scored.seeds).numpy(),
        )
        for name in _METHODS:
            table[f"score_{name}"] = -get_label_quality_scores(
                seeds, gold[rows].numpy(), method=name
            )
        tables.append(table)

    amae = Comparison(pd.concat(tables)).amae
    results = [
        [
            name,
            *(
                format_estimate(e.to_json())
                for e in (amae(name), amae("counterfactual") / amae(name))
            ),
        ]
        for name in _METHODS
    ]
    print(format_markdown_table(["cleanlab's method", "AMAE", "Counterfactual / it"], results))
