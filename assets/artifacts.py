"""The typed values that pass between assets.

The IO manager stores each field in a file whose format follows from the field's annotation. It
loads a field when a step first reads it, and only the fields read enter that step's fingerprint.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from daer_core.data.dataset import JsonObject
    from daer_core.evaluation.policies import PolicyResults
    from daer_core.evidence import Evidence, Lesson
    from daer_core.nn.devices import Tensors
    from daer_core.nn.lazy_tensors import LazyTensors
    from daer_core.report.findings import Findings as TaskFindings
    from daer_core.seeds.panel import PanelJson
    from daer_core.task.info import TaskDescription

# Contents by relative path.
Files = Mapping[str, bytes | str]


@dataclass(frozen=True)
class CheckResult:
    passed: bool
    detail: str
    # Whether a failure only warns, and lets later stages run.
    warning: bool = False


@dataclass(frozen=True, kw_only=True)
class Artifact:
    """A step's result.

    Attributes:
        metadata: Values to show in the UI. Text with several lines is Markdown.
        checks: The result of each asset check, by name.
        reports: Contents to publish, by their path under `reports/`.
    """

    metadata: Mapping[str, float | str] = field(default_factory=dict)
    checks: Mapping[str, CheckResult] = field(default_factory=dict)
    reports: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SimulatedData(Artifact):
    files: Files


@dataclass(frozen=True)
class Dataset(Artifact):
    """`views` has a row for each distinct crop, with its photo's digest; the study's come first."""

    questions: pd.DataFrame
    views: pd.DataFrame
    study_views: pd.DataFrame
    dataset_metadata: JsonObject

    def to_evidence(self, *feature_sets: Features | None, root: Path | None = None) -> Evidence:
        """Join the questions to those `feature_sets` that the task has.

        With `root`, the evidence can also open the photos in that directory.
        """
        from daer_core.evidence import Evidence

        if root:
            # This puts the photos' digests in the fingerprint.
            _ = self.views
        features = {
            name: tensor for part in feature_sets if part for name, tensor in part.features.items()
        }
        return Evidence(self.questions, features, self.dataset_metadata, root=root or Path())


@dataclass(frozen=True)
class Features(Artifact):
    features: Tensors


@dataclass(frozen=True)
class Weights(Artifact):
    weights: Tensors


@dataclass(frozen=True)
class StudySeeds(Artifact):
    """The baselines' scores are apart from the seeds, since one of them has read gold."""

    seeds: pd.DataFrame
    baselines: pd.DataFrame
    quality: Mapping[str, float]


@dataclass(frozen=True)
class ExactErrors(Artifact):
    errors: pd.DataFrame


@dataclass(frozen=True)
class Responses(Artifact):
    response: LazyTensors
    losses: LazyTensors
    quality: Mapping[str, float]

    def to_lesson(
        self, evidence: Evidence, seeds: StudySeeds | None = None, exact: ExactErrors | None = None
    ) -> Lesson:
        """Join the response to `evidence`, and to the `seeds` with their `exact` errors, if any."""
        from daer_core.study.preparation import build_lesson

        table = seeds.seeds if seeds else None
        if table is not None and exact:
            table = table.join(exact.errors["additional_error"])
        return build_lesson(evidence, self.response, self.losses.entries["loss"], table)


@dataclass(frozen=True)
class ExpertExamples(Artifact):
    """The parts of the lesson that `build_expert_lesson` returns."""

    questions: pd.DataFrame
    seeds: pd.DataFrame
    features: Tensors
    response: Tensors
    losses: Tensors

    def to_lesson(self, dataset: Dataset) -> Lesson:
        from daer_core.evidence import Evidence, Lesson

        evidence = Evidence(self.questions, self.features, dataset.dataset_metadata, self.response)
        return Lesson(evidence, self.losses["loss"], self.seeds)


@dataclass(frozen=True)
class MethodRun(Artifact):
    """One fold or repeat of a learned method, with the fields of a `RunResult`."""

    scores: pd.DataFrame
    weights: Tensors
    example_scores: pd.DataFrame | None


@dataclass(frozen=True)
class Scores(Artifact):
    """`by_seed` has only the scores that replays read, so that no other method affects plans."""

    paired: pd.DataFrame
    calibration: pd.DataFrame
    by_seed: pd.DataFrame
    task_info: TaskDescription


@dataclass(frozen=True)
class Policies(Artifact):
    """`replay` is as in `daer_core/evaluation/policies.py`; `planning` has daer's rules alone."""

    replay: pd.DataFrame
    planning: pd.DataFrame
    results: PolicyResults


@dataclass(frozen=True)
class Findings(Artifact):
    findings: TaskFindings


@dataclass(frozen=True)
class Figures(Artifact):
    """The galleries' `panels`, and the `svgs` that the page embeds, by name."""

    panels: Mapping[str, list[PanelJson]]
    svgs: Mapping[str, str]


@dataclass(frozen=True)
class Plans(Artifact):
    """The fields of each current `PlanSummary`, and the panels of its worst seeds by batch."""

    answers: pd.DataFrame
    summaries: list[JsonObject]
    worst_panels: Mapping[str, list[PanelJson]]
    overview: list[str]
    timeline: pd.DataFrame
