"""Six simulated weeks of the loop on a study's real clicks, with the workspace's plan.

Each week, a sixth of the study's photos get their real clicks, and the last week's tasks are
answered. A repeat click is simulated: it falls near the question's first click as often as a real
second click does in the study, and is otherwise gold plus the offset of another real click.
Experts give gold.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks._workspaces import time_command
from daer_core.data.photos import BOX_COLUMNS
from daer_core.formats.writers import format_markdown_table

_WEEK_COUNT = 6
# As shares of the box's size: how far apart two clicks on one spot are, and how far from gold
# a mistake is.
_REPEAT_DISTANCE, _MISTAKE_DISTANCE = 0.02, 0.15


def main(workspace: Path, random_seed: int = 0) -> None:
    """On a copy of an up-to-date workspace that has no batch yet."""
    rng = np.random.default_rng(random_seed)
    with tempfile.TemporaryDirectory() as directory:
        ignored = shutil.ignore_patterns(".dvc", ".git", "dagster")
        root = Path(shutil.copytree(workspace, Path(directory, "copy"), ignore=ignored))
        reports, inbox = root / "reports/viewpoint", root / "inbox/viewpoint"
        (inbox / "expert").mkdir(parents=True, exist_ok=True)
        artifacts = root / "artifacts/viewpoint"
        questions = pd.read_parquet(artifacts / "dataset/all/questions.parquet")
        clicks = pd.read_parquet(artifacts / "study_seeds/all/seeds.parquet").merge(questions)
        boxes = clicks[BOX_COLUMNS].to_numpy()
        clicks[["width", "height"]] = boxes[:, 2:] - boxes[:, :2]
        for axis, extent in (("x", "width"), ("y", "height")):
            clicks[f"offset_{axis}"] = (clicks[axis] - clicks[f"gold_{axis}"]) / clicks[extent]
        clicks = clicks.sample(frac=1, random_state=rng)
        first = clicks.drop_duplicates("question").set_index("question")
        repeat_rate = _measure_repeat_rate(clicks)
        photos = rng.permutation(first["photo"].unique())
        first["week"] = first["photo"].map(
            pd.Series(np.arange(len(photos)) % _WEEK_COUNT + 1, photos)
        )

        rows, issued = [], {"tasks": 0, "escalations": 0}
        due: dict[str, pd.DataFrame] = {}
        for week in range(1, _WEEK_COUNT + 1):
            answers = [first[first["week"] == week][["x", "y"]].reset_index().assign(**{"try": 1})]
            if len(tasks := due.get("tasks", pd.DataFrame())):
                answers.append(_simulate_repeats(tasks, first, repeat_rate, rng))
            pd.concat(answers).to_csv(inbox / f"week{week}.csv", index=False)
            if len(tasks := due.get("escalations", pd.DataFrame())):
                gold = first.loc[tasks["question"], ["gold_x", "gold_y"]]
                gold.set_axis(["x", "y"], axis=1).to_csv(inbox / f"expert/week{week}.csv")
            time_command(root, "run", "viewpoint/plans")
            for kind in issued:
                files = list(reports.glob(f"{kind}/**/week{week}.csv"))
                due[kind] = pd.concat(map(pd.read_csv, files)) if files else pd.DataFrame()
                issued[kind] += len(due[kind])

            table = pd.read_csv(reports / "answers.csv")
            accepted = table[table["status"] == "accepted"]
            errors = accepted.groupby("photo")["additional_error"].agg(["sum", "size"])
            mean = errors["sum"].sum() / len(accepted)
            standard_error = np.linalg.norm(errors["sum"] - mean * errors["size"]) / len(accepted)
            rows.append(
                [
                    week,
                    len(table),
                    *issued.values(),
                    f"{sum(issued.values()) / len(table):.1%}",
                    f"{(table['status'] == 'deferred').mean():.1%}",
                    f"{table['additional_error'].mean():.2f}",
                    f"{mean:.2f} ({standard_error:.2f})",
                    f"{accepted['score'].mean():.2f}",
                ]
            )
    header = ["Week", "Questions", "Re-queries", "Escalations", "Spent", "Deferred"]
    print(f"a real mistake is repeated {repeat_rate:.0%} of the time")
    print(format_markdown_table([*header, "MAE, all", "MAE, accepted (SE)", "Expected"], rows))


def _measure_repeat_rate(clicks: pd.DataFrame) -> float:
    """How often a question's second click is near its first, if that is a mistake."""
    offsets = clicks.set_index("question")[["offset_x", "offset_y"]]
    first, second = (offsets.groupby("question").nth(index) for index in (0, 1))
    first = first.loc[second.index]
    is_mistake = np.hypot(*first.to_numpy().T) > _MISTAKE_DISTANCE
    return float((np.hypot(*(second - first).to_numpy().T) < _MISTAKE_DISTANCE)[is_mistake].mean())


def _simulate_repeats(
    tasks: pd.DataFrame, first: pd.DataFrame, repeat_rate: float, rng: np.random.Generator
) -> pd.DataFrame:
    questions = first.loc[tasks["question"]]
    other = first.sample(len(questions), replace=True, random_state=rng)
    is_repeated = rng.random(len(questions)) < repeat_rate
    answers = tasks[["question", "try"]].copy()
    for axis, extent, near, far in (
        ("x", "width", "left", "right"),
        ("y", "height", "top", "bottom"),
    ):
        repeated = questions[f"offset_{axis}"] + rng.normal(0, _REPEAT_DISTANCE, len(questions))
        offsets = np.where(is_repeated, repeated, other[f"offset_{axis}"])
        position = questions[f"gold_{axis}"] + offsets * questions[extent]
        answers[axis] = position.clip(questions[near], questions[far]).round().to_numpy()
    return answers
