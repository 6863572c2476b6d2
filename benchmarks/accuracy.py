"""The methods over several trainings together, and on each half of the study's photos."""

from pathlib import Path

import pandas as pd

from daer_core import Comparison
from daer_core.data.hashing import hash_to_groups
from daer_core.evaluation.comparison import EstimateJson
from daer_core.formats.writers import format_markdown_table
from daer_core.report.findings import compare_methods
from daer_core.report.result_table import format_estimate, format_percent
from daer_core.tasks.registry import TASKS
from pipelines.workspace.base import Workspace


def main(workspaces: list[Path]) -> None:
    """The workspaces should differ in `seed` alone."""
    for name, scope in Workspace(workspaces[0]).params.scopes.items():
        scores, calibration = (
            _concat_runs([root / f"reports/{name}/{table}.parquet" for root in workspaces])
            for table in ("scores", "calibration")
        )
        baselines = {baseline: baseline for baseline in TASKS[name].baselines}
        results = compare_methods(scores, calibration, baselines, scope.params.tables)
        methods, baseline, paper = (
            results["methods"],
            results["best_baseline"],
            results["best_of_paper"],
        )
        print(f"## {name}: the best baseline is {baseline}, the best of the paper's {paper}\n")
        amaes: dict[str, EstimateJson] = {
            m: {"value": methods[m]["amae"], "interval": methods[m]["interval"]} for m in methods
        }
        rows = [[label, format_estimate(amaes[m])] for m, label in results["labels"].items()]
        print(format_markdown_table(["Method", "AMAE"], rows))

        half, rows = hash_to_groups(scores["photo"], 2, "half"), []
        for title, subset in (
            ("All", scores),
            ("Development", scores[half == 0]),
            ("Held out", scores[half == 1]),
        ):
            amae = Comparison(subset).amae
            best = min(map(amae, baselines), key=lambda estimate: estimate.value)
            of_paper = min(best, amae(paper), key=lambda estimate: estimate.value)
            ratios = (
                amae("daer") / best,
                amae("counterfactual") / best,
                amae("counterfactual") / of_paper,
            )
            rows.append([title, *(format_estimate(ratio.to_json(), 2) for ratio in ratios)])
        header = [
            "Photos",
            "DAER / baseline",
            "Counterfactual / baseline",
            "Counterfactual / paper's best",
        ]
        print(format_markdown_table(header, rows))

        rows = []
        for index, target in enumerate(results["targets"]):
            baseline_share = min(methods[m]["rejected_shares"][index] for m in baselines)
            daer, counterfactual = (
                methods[m]["rejected_shares"][index] for m in ("daer", "counterfactual")
            )
            rows.append(
                [
                    f"{target:.3g}",
                    *map(
                        format_percent,
                        (baseline_share, daer, counterfactual, 1 - counterfactual / baseline_share),
                    ),
                ]
            )
        print(
            format_markdown_table(
                ["Target MAE", "Best baseline", "DAER", "Counterfactual", "Fewer"], rows
            )
        )

        rows = [
            [
                row["selection"],
                f"{row['coverage']:.0%}",
                *(format_estimate(row[k], 2) for k in ("score", "error", "ratio")),
            ]
            for row in results["calibration"]
        ]
        print(
            format_markdown_table(["Seeds", "Coverage", "Mean score", "Mean error", "Ratio"], rows)
        )


def _concat_runs(files: list[Path]) -> pd.DataFrame:
    tables = enumerate(map(pd.read_parquet, files))
    return pd.concat(table.assign(run=f"{n}/" + table["run"].astype(str)) for n, table in tables)
