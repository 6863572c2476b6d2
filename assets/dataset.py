"""The sources, and the data set that is read from them."""

import dagster as dg

from assets.artifacts import CheckResult, Dataset, SimulatedData
from assets.resources import WorkspaceResource
from assets.scope import INBOX, TaskScope

_CHECKS = {
    "photos_stay_in_one_fold": "No photo is in two folds, or in both training and the study.",
    "folds_have_photos": "Each of the five folds has a photo.",
    "copies_stay_in_one_fold": "Nor is a copy of a photo under another name. This only warns.",
}


def define_sources(scope: TaskScope) -> list[dg.AssetSpec]:
    """Return the external assets: the user's data, and the inbox."""
    spec = scope.spec
    descriptions = {spec.checkpoint: "The published task model."}
    descriptions |= {spec.crowd: "The crowd's answers to the study."} if spec.crowd else {}
    descriptions[spec.dataset] = "Photos with their labels and gold seeds."
    by_name = {n: descriptions[s] for n, s in scope.sources.items() if not scope.is_simulated(s)}
    return [
        dg.AssetSpec(scope.get_key(name), description=text, group_name=scope.name, kinds={"file"})
        for name, text in (by_name | {INBOX: "Batches of new answers."}).items()
    ]


def define_demo_data(scope: TaskScope) -> dg.AssetsDefinition:
    @dg.asset(**scope.get_options())
    @scope.memoize("demo")
    def demo_data(workspace: WorkspaceResource) -> SimulatedData:
        """Simulated photos, labels and clicks, in the real data set's formats."""
        assert scope.params.demo
        files = workspace.load_task(scope.name).simulate_data(scope.params.demo)
        return SimulatedData(files, metadata={"files": len(files)})

    return demo_data


def define_dataset(scope: TaskScope) -> dg.AssetsDefinition:
    crowd = scope.spec.crowd if scope.params.has_published_folds else None

    @dg.asset(
        deps=scope.get_deps(scope.spec.dataset, crowd),
        check_specs=scope.get_check_specs("dataset", _CHECKS),
        **scope.get_options(),
    )
    @scope.memoize("folds", "samples")
    def dataset(workspace: WorkspaceResource) -> Dataset:
        """The questions with their gold seeds, labels and folds, and the crops to encode."""
        from daer_core.study.preparation import prepare_dataset

        prepared = prepare_dataset(
            workspace.load_task(scope.name),
            workspace.read_source(scope.name, scope.spec.dataset),
            workspace.read_source(scope.name, crowd) if crowd else None,
        )
        errors = {
            # The authors' folds go by path, and so put a few photos in two.
            "photos_stay_in_one_fold": (prepared.photo_overlap, crowd is not None),
            "folds_have_photos": (prepared.empty_folds, False),
            "copies_stay_in_one_fold": (prepared.copy_overlap, True),
        }
        return Dataset(
            prepared.dataset.questions,
            prepared.views,
            prepared.study_views,
            prepared.dataset.metadata,
            metadata=prepared.dataset.counts,
            checks={
                name: CheckResult(not error, error or "", is_warning)
                for name, (error, is_warning) in errors.items()
            },
        )

    return dataset
