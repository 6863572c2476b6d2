"""Scoring from a service: a task's trained models in one directory, and the class that loads it."""

import json
import tempfile
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Self

import pandas as pd
from safetensors import SafetensorError
from safetensors.torch import load_file

from daer_core.data.dataset import UNLABELED_COLUMNS
from daer_core.errors import DaerError
from daer_core.evidence import Evidence
from daer_core.formats.score_tables import ERROR
from daer_core.formats.writers import format_csv
from daer_core.methods.counterfactual import Counterfactual
from daer_core.nn.devices import DeviceCache, Tensors, choose_device
from daer_core.nn.layers import strip_prefix
from daer_core.nn.pretrained import use_pretrained_directory
from daer_core.requery.cache import MemoryCache
from daer_core.requery.ingestion import Batch
from daer_core.requery.log import AnswerLog
from daer_core.requery.matching import ImageIndex
from daer_core.requery.outputs import select_public_columns
from daer_core.requery.planner import Planner
from daer_core.requery.policy import ReviewPolicy
from daer_core.requery.scoring import TrainedTask
from daer_core.task.base import Task
from daer_core.task.prior import PRECOMPUTED
from daer_core.tasks.registry import TASKS, find_task_spec

SCORER_FORMAT = 1
_MANIFEST, _WEIGHTS, _PRETRAINED = "scorer.json", "weights.safetensors", "pretrained"
_TABLES = ("questions", "views", "schema", "replay")
_DEFAULT_CACHE_BYTES = 2**29


class Scorer:
    """A task's trained models, for use without a workspace. Create one with `Scorer.load`.

    It stores nothing between calls but the encodings of recent photos. Several threads may share
    one; their calls run one at a time.
    """

    def __init__(
        self,
        models: TrainedTask,
        index: ImageIndex,
        policy: ReviewPolicy,
        directory: Path,
        device: DeviceCache,
    ) -> None:
        self._models, self._index, self._policy = models, index, policy
        self._directory, self._device, self._lock = directory, device, threading.Lock()

    @classmethod
    def load(
        cls,
        directory: Path | str,
        *,
        task: Task[Any] | None = None,
        device: str = "auto",
        cache_bytes: int = _DEFAULT_CACHE_BYTES,
    ) -> Self:
        """Open a copy of `reports/<task>/scorer/`. No code in it is run, and nothing downloaded.

        Args:
            directory: The copy.
            task: For a task of your own, an instance of its class.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.
            cache_bytes: The most memory for recent photos' encodings and responses.
        """
        directory = Path(directory).resolve()
        manifest, tables, weights = _read_directory(directory)
        name, values = manifest["task"], manifest["params"]
        if (spec := find_task_spec(name, values)) is None:
            raise DaerError(f"{directory}: this version of daer has no task {name!r}")
        if task is None:
            if not callable(spec.factory):
                raise DaerError(
                    f"{directory}: {name} is not one of {', '.join(TASKS)}; pass an instance of "
                    f"its class in {spec.factory.path} as `task`"
                )
            task = spec.factory()
        task = task.bind(spec.params_type.model_validate(values))

        cache, memory = DeviceCache(choose_device(device)), MemoryCache(cache_bytes)
        sections = partial(strip_prefix, {k: v.to(cache.device) for k, v in weights.items()})
        with cache.activate():
            methods = {
                int(fold): Counterfactual(
                    task, {int(inner): sections(prior) for inner, prior in priors.items()}
                ).load_weights(sections(f"method_{fold}"))
                for fold, priors in manifest["priors"].items()
            }
        models = TrainedTask(
            task,
            Evidence(tables["schema"], {}, manifest["metadata"], sections("response")),
            tables["views"][:0],
            {stage: sections(stage) for stage in manifest["feature_sets"]},
            sections("task_model"),
            methods,
            sections("seeders") if manifest["has_seeders"] else None,
            {name: memory.select(name) for name in (*manifest["feature_sets"], "response")},
        )
        policy = ReviewPolicy(
            task.task_params.plan,
            tables["replay"],
            task.info.max_loss,
            manifest["has_seeders"],
            is_capped=False,
        )
        index = ImageIndex(tables["questions"], tables["views"], None, spec.dataset.name)
        return cls(models, index, policy, directory, cache)

    def score(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Fuse and judge the answers in `frame`, as a plan with no limit on reviews would.

        Args:
            frame: A row for each answer, with the columns of the task's plain table. `photo` is
                the path of a file. Pass a question's earlier answers too, to have them fused.

        Returns:
            A row for each question, in the order of `frame`, with the columns of answers.csv
            that describe it, its seeds and its prediction; `score`; `value`, the fall in that
            expected from one more answer; and `decision`: `accept`, `requery` or `escalate`.

        Raises:
            DaerError: If a row or a photo cannot be used.
        """
        space, now = self._models.task.seed_space, datetime.now(UTC).isoformat(timespec="seconds")
        assess = partial(self._models.assess, repair=self._policy.params.repair)
        planner = Planner(space, self._index, assess, AnswerLog(), now)
        with tempfile.TemporaryDirectory() as directory:
            # Through a file, so that a frame is read by exactly the rules of a batch.
            file = Path(directory, "frame.csv")
            file.write_text(format_csv(frame), encoding="utf-8")
            try:
                given = space.read_answers(file, space.answer_columns)
                with (
                    self._lock,
                    self._device.activate(),
                    use_pretrained_directory(self._directory / _PRETRAINED),
                ):
                    planner.receive_batch(Batch("frame", "frame", file), given, self._index)
            except DaerError as error:
                message = str(error).replace(str(file), "the frame (its header is row 1)")
                raise DaerError(message) from None

        decided = planner.decide_questions(self._policy)
        rows = planner.log.deliveries.groupby("question")["row"].min()[decided.index].sort_values()
        references = given.rows.drop_duplicates("row").set_index("row")["photo"]
        decided = decided.loc[rows.index].assign(photo=rows.map(references))
        table = select_public_columns(decided, space, "value", "decision")
        return table.drop(columns=ERROR, errors="ignore")


def export_scorer(name: str, models: TrainedTask, replay: pd.DataFrame) -> dict[str, object]:
    """Return the contents of the directory that `Scorer.load` reads, by relative path.

    It has the data set's photo ids, digests and boxes, but no photo or gold seed.

    Args:
        name: The task's key in params.yaml.
        models: Its trained models.
        replay: `ReviewPolicy.replay`.
    """
    task, questions = models.task, models.dataset.questions
    entries = task.create_gold_prior().response_entries if task.seed_space.is_enumerable else ()
    # Without rows, these give the shapes of what a scorer computes.
    templates = {
        **models.feature_sets,
        "response": models.dataset.lazy_response.select(*entries).take(slice(0)),
    }
    sections: dict[str, Mapping[str, Any]] = {
        section: {key: values[:0] for key, values in tensors.items()}
        for section, tensors in templates.items()
    }
    sections |= {"task_model": models.model_weights, "seeders": models.seeder_weights or {}}
    priors: dict[int, dict[int, str]] = {}
    for fold, method in models.methods.items():
        sections[f"method_{fold}"] = method.get_weights()
        for inner, weights in method.prior_weights.items():
            section = "prior_{}_{}".format(*sorted((fold, inner)))
            priors.setdefault(fold, {})[inner] = section
            sections[section] = {k: v for k, v in weights.items() if not k.startswith(PRECOMPUTED)}

    public = [*UNLABELED_COLUMNS, *task.seed_space.matching_columns]
    manifest = {
        "format": SCORER_FORMAT,
        "task": name,
        "params": task.task_params.model_dump(mode="json"),
        "metadata": models.dataset.metadata,
        "feature_sets": list(models.feature_sets),
        "has_seeders": models.seeder_weights is not None,
        "priors": priors,
    }
    tables = (
        questions[questions.columns.intersection(public)],
        models.views,
        questions[:0],
        replay,
    )
    return {
        _MANIFEST: manifest,
        _WEIGHTS: {
            f"{section}.{key}": values.clone()
            for section, tensors in sections.items()
            for key, values in tensors.items()
        },
        **{f"{stem}.parquet": table for stem, table in zip(_TABLES, tables, strict=True)},
        **{f"{_PRETRAINED}/{path}": value for path, value in task.export_pretrained().items()},
    }


def _read_directory(directory: Path) -> tuple[Any, dict[str, pd.DataFrame], Tensors]:
    try:
        manifest = json.loads((directory / _MANIFEST).read_bytes())
        if (version := manifest["format"]) != SCORER_FORMAT:
            raise DaerError(
                f"{directory} has the scorer format {version}, and this daer reads "
                f"{SCORER_FORMAT}; use the version of daer that wrote it, or export it again"
            )
        tables = {stem: pd.read_parquet(directory / f"{stem}.parquet") for stem in _TABLES}
        return manifest, tables, load_file(directory / _WEIGHTS)
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise DaerError(
            f"{directory} is not a whole copy of reports/<task>/scorer/: {error}"
        ) from None
