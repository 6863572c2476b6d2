"""The task model, and its response to every seed."""

from typing import TYPE_CHECKING

import dagster as dg

from assets.artifacts import (
    CheckResult,
    Dataset,
    ExactErrors,
    Features,
    Responses,
    StudySeeds,
    Weights,
)
from assets.resources import WorkspaceResource
from assets.scope import TaskScope

if TYPE_CHECKING:
    from daer_core.nn.devices import Tensors

_CHECKS = {"losses_are_valid": "Every loss is a finite number, and none is negative."}


def wrap_weights(weights: "Tensors") -> Weights:
    return Weights(weights, metadata={"weights": sum(t.numel() for t in weights.values())})


def define_task_model(scope: TaskScope) -> dg.AssetsDefinition:
    checkpoint = scope.spec.checkpoint if scope.params.has_checkpoint else None

    @dg.asset(
        ins=scope.get_ins(features=scope.model_features),
        deps=scope.get_deps(checkpoint),
        **scope.get_options(uses_device=True),
    )
    @scope.memoize("model", *([] if checkpoint else ["seed"]), ancestors=scope.get_ins("dataset"))
    def task_model(workspace: WorkspaceResource, dataset: Dataset, features: Features) -> Weights:
        """The task model f(x, s), trained with gold seeds or loaded from a checkpoint."""
        from daer_core.data.dataset import TRAIN
        from daer_core.study.preparation import select_split, train_task_model

        task, evidence = workspace.load_task(scope.name), dataset.to_evidence(features)
        if checkpoint:
            path = workspace.read_source(scope.name, checkpoint).root
            return wrap_weights(task.load_checkpoint(path, select_split(evidence, TRAIN)))
        return wrap_weights(train_task_model(task, evidence, scope.random_seed))

    return task_model


def define_responses(scope: TaskScope) -> dg.AssetsDefinition:
    optional = ["study_seeds"] if scope.spec.response_reads_seeds else []

    @dg.asset(
        ins=scope.get_ins("task_model", *optional),
        check_specs=scope.get_check_specs("responses", _CHECKS),
        **scope.get_options(uses_device=True),
    )
    @scope.memoize(
        "model", "samples", ancestors=scope.get_ins("dataset", features=scope.model_features)
    )
    def responses(
        workspace: WorkspaceResource,
        dataset: Dataset,
        features: Features,
        task_model: Weights,
        study_seeds: StudySeeds | None = None,
    ) -> Responses:
        """The error cache: the task model's output and loss under every seed."""
        from daer_core.nn.lazy_tensors import LazyTensors
        from daer_core.study.preparation import compute_responses

        root = workspace.locate_dataset(scope.name) if study_seeds else None
        cache = compute_responses(
            workspace.load_task(scope.name),
            task_model.weights,
            dataset.to_evidence(features, root=root),
            study_seeds.seeds if study_seeds else None,
            scope.spec.learns_from_study,
        )
        loss, seed_count = cache.loss, cache.response.entries["prediction"].template.shape[1]
        invalid_count = sum(int((~b.isfinite() | (b < 0)).sum()) for b in loss.iterate_batches())
        check = CheckResult(not invalid_count, f"{invalid_count} losses are negative or not finite")
        return Responses(
            cache.response,
            LazyTensors({"loss": loss}),
            cache.quality,
            metadata={"questions": len(loss), "seeds each": seed_count, **cache.quality},
            checks={"losses_are_valid": check},
        )

    return responses


def define_exact_errors(scope: TaskScope) -> dg.AssetsDefinition:
    @dg.asset(
        ins=scope.get_ins("task_model", "study_seeds"),
        **scope.get_options(uses_device=True),
    )
    @scope.memoize("model", ancestors=scope.get_ins("dataset", features=scope.model_features))
    def exact_errors(
        workspace: WorkspaceResource,
        dataset: Dataset,
        features: Features,
        task_model: Weights,
        study_seeds: StudySeeds,
    ) -> ExactErrors:
        """Each study seed's error and baselines at the exact click, as the authors have them."""
        from daer_core.data.dataset import STUDY
        from daer_core.study.preparation import select_split

        task, study = (
            workspace.load_task(scope.name),
            select_split(dataset.to_evidence(features), STUDY),
        )
        return ExactErrors(task.compute_exact_errors(task_model.weights, study, study_seeds.seeds))

    return exact_errors
