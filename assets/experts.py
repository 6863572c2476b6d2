"""Experts' answers, up to the record that `refit` names, as examples to learn from."""

import dagster as dg

from assets.artifacts import Dataset, ExpertExamples, Features, Responses, Weights
from assets.models import build_image_index, build_trained_task
from assets.resources import WorkspaceResource
from assets.scope import TaskScope


def define_expert_examples(scope: TaskScope) -> dg.AssetsDefinition:
    ins = scope.get_ins("features", "closer_features", "responses")
    ancestors = scope.get_ins("dataset", "crops", "task_model")

    @dg.asset(ins=ins, **scope.get_options(uses_device=True))
    @scope.memoize("refit", "features", "closer_look", "model", ancestors=ancestors)
    def expert_examples(
        workspace: WorkspaceResource,
        dataset: Dataset,
        features: Features,
        task_model: Weights,
        responses: Responses,
        closer_features: Features | None = None,
        crops: Features | None = None,
    ) -> ExpertExamples:
        """The questions that experts settled, with their features and the crowd's answers."""
        from daer_core.study.experts import build_expert_lesson

        assert scope.params.refit is not None
        stored = {"features": features, "closer_features": closer_features, "crops": crops}
        lesson = build_expert_lesson(
            build_trained_task(workspace, scope, dataset, stored, task_model, responses),
            workspace.read_log(scope.name, scope.params.refit),
            build_image_index(scope, dataset, workspace.index_photos(scope.name)),
            scope.spec.crowd is None,
        )
        return ExpertExamples(
            lesson.questions,
            lesson.seeds,
            lesson.evidence.features,
            dict(lesson.evidence.response),
            {"loss": lesson.loss},
            metadata={"questions": len(lesson.questions), "crowd's answers": len(lesson.seeds)},
        )

    return expert_examples
