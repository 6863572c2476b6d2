"""A warm `Scorer.score` on viewpoint, against encoding the same photos."""

import shutil
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks._workspaces import StoredTask
from daer_core import Scorer
from daer_core.data.hashing import compute_file_digest
from daer_core.evidence import Evidence

_REPEAT_COUNT = 10


def main(workspace: Path, photo_count: int = 200) -> None:
    """The photos are copies of the study's with other bytes, and so count as new."""
    stored = StoredTask(workspace, "viewpoint")
    task, root = stored.task, stored.runtime.locate_dataset("viewpoint")
    questions = stored.load_asset("dataset").questions.query("split == 'study'")
    questions = questions[
        questions["view"].isin(questions.drop_duplicates("photo")["view"][:photo_count])
    ]
    model, scorer = (
        task.load_model(stored.load_asset("task_model").weights),
        Scorer.load(workspace / "reports/viewpoint/scorer"),
    )

    with tempfile.TemporaryDirectory() as directory:
        paths = {}
        for index, path in enumerate(questions["path"].unique()):
            paths[path] = str(shutil.copy(root / path, Path(directory, f"{index}.jpg")))
            with Path(paths[path]).open("ab") as file:
                file.write(b"new")
        questions = questions.assign(
            path=questions["path"].map(paths), view=pd.factorize(questions["view"])[0]
        )
        frame = task.seed_space.describe_questions(questions).assign(
            photo=questions["path"], x=questions["gold_x"], y=questions["gold_y"]
        )
        views = questions.drop_duplicates("view")
        views = views.assign(digest=[compute_file_digest(Path(path)) for path in views["path"]])
        task.extract_features(views[:1], Path())
        scorer.score(frame[:1])

        times = [time.process_time()]
        for _ in range(_REPEAT_COUNT):
            scorer.score(frame[:1])
        times.append(time.process_time())
        for _ in range(_REPEAT_COUNT):
            task.extract_features(views[:1], Path())
        times.append(time.process_time())
        scorer.score(frame)
        times.append(time.process_time())
        model.compute_predictions(
            Evidence(questions, task.extract_features(views, Path())), task.seed_space.candidates
        )
        times.append(time.process_time())

    one, encoding, many, alone = pd.Series(times).diff()[1:] / [_REPEAT_COUNT, _REPEAT_COUNT, 1, 1]
    print(f"one answer: {one:.3f} CPU s; its encoding: {encoding:.3f}; ratio {one / encoding:.2f}")
    print(
        f"{len(frame):,} answers on {len(views)} new photos: {many:.1f} CPU s; "
        f"the task model alone: {alone:.1f}; ratio {many / alone:.2f}"
    )
