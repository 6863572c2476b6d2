"""Tracking, with the real clicks dealt to five simulated workers of whom one is careless."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks._careless import iterate_folds
from benchmarks._workspaces import StoredTask
from daer_core.data.hashing import hash_to_groups
from daer_core.evaluation.bootstrap import Resamples, compute_interval
from daer_core.evidence import column
from daer_core.formats.writers import format_markdown_table
from daer_core.report.result_table import format_estimate
from daer_core.requery.annotators import compute_outlier_scales, estimate_outlier_rates

_WORKERS = ["careless", "b", "c", "d", "e"]
_REVIEW_SHARES = (0, 0.1, 0.2)


def main(workspace: Path, carelessness: float = 0.5) -> None:
    """The careless worker confuses left and right, or clicks anywhere, that often."""
    folds = []
    for method, lesson in iterate_folds(StoredTask(workspace, "viewpoint"), carelessness):
        marks = lesson.seeds.assign(photo=lesson.questions["photo"].to_numpy(), version="")
        marks["annotator"] = np.take(_WORKERS, hash_to_groups(marks["question"], 5, "worker"))
        marks["seed"] = marks["seed"].mask(marks["annotator"] == "careless", marks["careless_seed"])
        priors, rows = (
            method.predict_priors(lesson.evidence.drop_labels()),
            torch.arange(len(marks)),
        )
        marks["outlier_ratio"] = method.compute_outlier_ratios(
            priors, rows, column(marks, "seed")
        ).numpy()
        folds.append((method, priors, marks, lesson.compute_additional_errors()))
    everything = pd.concat([marks for _, _, marks, _ in folds])
    rates, scales = estimate_outlier_rates(everything)[0], compute_outlier_scales(everything)
    print(
        format_markdown_table(
            ["Worker", "Outlier rate"], [[n, f"{r:.1%}"] for n, r in rates.sort_values().items()]
        )
    )

    tables = []
    for method, priors, marks, errors in folds:
        answers = column(marks, ["seed"])
        tracked = torch.tensor(marks["annotator"].map(scales).to_numpy("float32"))[:, None]
        for name, outlier_scales in (("untracked", None), ("tracked", tracked)):
            [decision] = method.decide(priors, answers, [answers >= 0], [True], outlier_scales)
            marks[f"{name}_error"] = errors.gather(1, decision.seed[:, None])[:, 0].numpy()
            marks[f"{name}_score"] = decision.score.numpy()
        tables.append(marks)
    table, results = pd.concat(tables), []
    resamples = Resamples.from_photos(table["photo"])
    for share in _REVIEW_SHARES:
        before, after = (
            table[f"{name}_error"].where(table[f"{name}_score"].rank(pct=True) <= 1 - share, 0)
            for name in ("untracked", "tracked")
        )
        interval = compute_interval(resamples.compute_mean(after - before))
        change = format_estimate({"value": float((after - before).mean()), "interval": interval})
        results.append([f"{share:.0%}", f"{before.mean():.3f}", f"{after.mean():.3f}", change])
    print(format_markdown_table(["Sent to an expert", "Untracked", "Tracked", "Change"], results))
