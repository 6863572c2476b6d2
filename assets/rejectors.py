"""DAER with its ablations, and the user's own methods, for each fold or repeat."""

from typing import TYPE_CHECKING

import dagster as dg

from assets.artifacts import (
    Dataset,
    ExactErrors,
    Features,
    MethodRun,
    Responses,
    StudySeeds,
    Weights,
)
from assets.resources import WorkspaceResource
from assets.scope import TaskScope, get_op_options
from daer_core.data.sources import Script
from daer_core.params import FOLDS

if TYPE_CHECKING:
    from daer_core.study.runs import RunResult


class RepeatConfig(dg.Config):
    """Without a `fold`, the method learns from the training list and scores the whole study."""

    repeat: int
    fold: int | None = None


def list_runs(scope: TaskScope) -> dict[str, RepeatConfig]:
    """Return each training of a learned method, by name."""
    repeats = range(scope.params.repeats)
    if not scope.spec.learns_from_study:
        return {f"repeat_{repeat}": RepeatConfig(repeat=repeat) for repeat in repeats}
    return {
        f"fold_{fold}" + f"_repeat_{repeat}" * bool(repeat): RepeatConfig(repeat=repeat, fold=fold)
        for repeat in repeats
        for fold in range(FOLDS)
    }


def wrap_run(result: "RunResult") -> MethodRun:
    return MethodRun(result.scores, result.weights, result.example_scores, metadata=result.counts)


def define_rejectors(scope: TaskScope) -> dg.AssetsDefinition:
    optional = ["task_model"] if scope.spec.is_end_to_end else []
    ins = scope.get_ins("responses", "study_seeds", "exact_errors")
    ancestors = scope.get_ins("dataset", *optional, features=scope.model_features)

    @dg.op(ins=dict.fromkeys(ins, dg.In()), **get_op_options(uses_device=True))
    @scope.memoize("rejector", "seed", ancestors=ancestors)
    def train_rejectors(
        config: RepeatConfig,
        workspace: WorkspaceResource,
        dataset: Dataset,
        features: Features,
        responses: Responses,
        study_seeds: StudySeeds,
        exact_errors: ExactErrors | None = None,
        task_model: Weights | None = None,
    ) -> MethodRun:
        """DAER and its three ablations, with their scores."""
        from daer_core.data.dataset import TRAIN
        from daer_core.study.preparation import select_split
        from daer_core.study.runs import Run, run_rejectors

        evidence = dataset.to_evidence(features)
        result = run_rejectors(
            workspace.load_task(scope.name),
            responses.to_lesson(evidence, study_seeds, exact_errors),
            Run(config.fold, config.repeat, scope.random_seed),
            task_model.weights if task_model else {},
            select_split(evidence, TRAIN),
        )
        return wrap_run(result)

    runs = {name: (train_rejectors, config) for name, config in list_runs(scope).items()}
    return scope.fan_out("rejectors", ins, runs)


def define_methods(scope: TaskScope) -> dg.AssetsDefinition:
    ins = scope.get_ins("features", "closer_features", "responses", "study_seeds", "exact_errors")

    def define_op(name: str, script: Script) -> dg.OpDefinition:
        @dg.op(ins=dict.fromkeys(ins, dg.In()), **get_op_options(uses_device=False))
        @scope.memoize("seed", files=[script], ancestors=scope.get_ins("dataset"))
        def fit_method(
            config: RepeatConfig,
            workspace: WorkspaceResource,
            dataset: Dataset,
            features: Features,
            responses: Responses,
            study_seeds: StudySeeds,
            closer_features: Features | None = None,
            exact_errors: ExactErrors | None = None,
        ) -> MethodRun:
            """The user's own methods, with their scores."""
            from daer_core.study.runs import Run, run_method

            root = workspace.locate_dataset(scope.name)
            evidence = dataset.to_evidence(features, closer_features, root=root)
            lesson = responses.to_lesson(evidence, study_seeds, exact_errors)
            run = Run(config.fold, config.repeat, scope.random_seed)
            return wrap_run(run_method(workspace.load_method(script), name, lesson, run))

        return fit_method

    methods = scope.params.methods.items()
    ops = {name: define_op(name, Script(m.file, "OwnMethod")) for name, m in methods if m.file}
    runs = {
        f"{method}_{name}": (op, config)
        for method, op in ops.items()
        for name, config in list_runs(scope).items()
    }
    return scope.fan_out("methods", ins, runs, uses_device=False)
