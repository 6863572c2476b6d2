"""The commands that work on files alone, with no workspace."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer


def seeds(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...")],
    gold: Annotated[Path | None, typer.Option(help="Click-Here's keypoint table.")] = None,
) -> None:
    """Print the seeds in crowd files as plain CSV; with --gold, the paper's pairs."""
    from daer_core.formats.writers import format_csv
    from daer_core.tasks import listing

    table, counts, notes = listing.list_pairs(files, gold) if gold else listing.list_seeds(files)
    sys.stdout.write(format_csv(table))
    for note in notes:
        print(note, file=sys.stderr)
    for name, count in counts.items():
        if count or not name.startswith("dropped"):
            print(f"{count:,} {name}", file=sys.stderr)


def evaluate(
    table: Path,
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
    against: Annotated[
        str | None, typer.Option(help="The method to show paired differences from.")
    ] = None,
    target_mae: Annotated[
        list[float] | None, typer.Option(min=0, help="Also give the share to reject for this MAE.")
    ] = None,
) -> None:
    """Metrics for a table with additional_error and one or more score_<method> columns."""
    from daer_core.evaluation.comparison import Comparison
    from daer_core.formats.score_tables import read_scores
    from daer_core.report.terminal import format_comparison

    summary = Comparison(read_scores(table).values).summarize_methods(target_mae or [])
    print(json.dumps(summary, indent=1) if as_json else format_comparison(summary, against))


def plan(
    table: Path,
    budget: Annotated[str | None, typer.Option(metavar="N|P%", help="Reviews to spend.")] = None,
    target_mae: Annotated[float | None, typer.Option(help="The MAE to promise.")] = None,
    calibration: Annotated[Path | None, typer.Option(help="Such as calibration.parquet.")] = None,
    method: Annotated[str | None, typer.Option(help="Whose score column to plan by.")] = None,
    confidence: Annotated[float, typer.Option(help="That the target MAE is met.")] = 0.9,
    certified: Annotated[
        bool, typer.Option("--certified", help="A finite-sample guarantee.")
    ] = False,
    max_error: Annotated[
        float | None, typer.Option(help="The largest error that a seed can add.")
    ] = None,
) -> None:
    """Print a table of scores as CSV, with a decision for each row. High scores are rejected.

    The table has a score_<method> column, or is one of daer's own plans or answers.csv.
    """
    from daer_core.formats.writers import format_csv
    from daer_core.planning.table_plan import plan_table

    decided, notes = plan_table(
        table, budget, target_mae, calibration, method, confidence, certified, max_error
    )
    sys.stdout.write(format_csv(decided))
    print(*notes, sep="\n", file=sys.stderr)
