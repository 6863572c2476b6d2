"""The steps of the asset graph: each asset's op, or the ops of its folds."""

from collections.abc import Iterable
from dataclasses import dataclass

import dagster as dg

from assets.artifacts import SimulatedData
from assets.scope import INBOX, CachePolicy
from pipelines.store.artifacts import SINGLE_RUN, StepKey


@dataclass(frozen=True)
class Step:
    """A view of the Dagster definitions, for what must be known without running them.

    Attributes:
        upstream: The steps of the assets that it reads.
        sources: The names of the external assets that it reads.
    """

    key: StepKey
    asset: dg.AssetsDefinition
    op: dg.OpDefinition
    policy: CachePolicy
    upstream: list[StepKey]
    sources: list[str]

    @property
    def reads_inbox(self) -> bool:
        return INBOX in self.sources

    @property
    def is_source(self) -> bool:
        """Whether its result stands for the user's files, which later steps read as such."""
        return self.policy.output_type is SimulatedData


def derive_steps(assets: Iterable[dg.AssetsDefinition]) -> dict[StepKey, Step]:
    """Return the steps of `assets`, each of which comes after those that it reads."""
    steps: dict[StepKey, Step] = {}
    by_asset: dict[dg.AssetKey, list[StepKey]] = {}
    ancestors: dict[dg.AssetKey, set[dg.AssetKey]] = {}
    for asset in assets:
        (task, stage), parents = asset.key.path, set(asset.dependency_keys)
        ancestors[asset.key] = parents.union(*(ancestors.get(key, ()) for key in parents))
        sources = sorted(key.path[-1] for key in parents if key not in by_asset)
        by_asset[asset.key] = []
        for op in asset.node_def.iterate_op_defs():
            function = op.compute_fn.decorated_fn  # type: ignore[union-attr]
            if policy := vars(function).get("cache_policy"):
                inputs = parents | set(policy.ancestors.values())
                if unordered := inputs - ancestors[asset.key]:
                    raise ValueError(f"{asset.key} reads {unordered}, which is not upstream of it")
                upstream = [k for other, keys in by_asset.items() if other in inputs for k in keys]
                run = SINGLE_RUN if op is asset.node_def else op.name[len(f"{task}__{stage}__") :]
                key = StepKey(task, stage, run)
                steps[key] = Step(key, asset, op, policy, upstream, sources)
                by_asset[asset.key].append(key)
    return steps
