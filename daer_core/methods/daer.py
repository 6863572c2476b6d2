"""DAER on a task: a rejector trained on uniformly random seeds, whose errors are looked up."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from daer_core.evidence import Evidence, Lesson
from daer_core.methods.rejector import RejectorNetwork, Samples
from daer_core.nn.devices import Tensors, get_current_device
from daer_core.nn.layers import merge_state_dicts
from daer_core.params import RejectorParams
from daer_core.task.base import Task
from daer_core.task.method import Rejector, Seeds, Variant

# Validation takes this many seeds of each question, or all if it has fewer.
_VALIDATION_SEED_COUNT = 32


@dataclass(frozen=True)
class SeedPool:
    """Distinct random seeds of each question, with all that training reads of the response.

    `photo_inputs` is [questions, inputs]. The `samples` are [questions, seeds, ...], and have
    only the inputs that depend on the seed.
    """

    photo_inputs: Tensor
    samples: Samples


class Daer(Rejector):
    """The paper's section 3.2, on the inputs that the task computes.

    Args:
        task: The source of the inputs, the rule for a correct seed, and `rejector` params.
        variant: DAER or an ablation.
        pools: Variants that are fitted to the same lessons may share one empty list. They then
            learn from the same seeds, which are drawn once.
    """

    def __init__(
        self, task: Task[Any], variant: Variant, pools: list[SeedPool] | None = None
    ) -> None:
        self._task, self._variant, self._shared_pools = task, variant, pools
        self._params: RejectorParams = task.task_params.rejector

    def fit(self, training: Lesson, validation: Lesson) -> None:
        params, pools = self._params, [] if self._shared_pools is None else self._shared_pools
        count = params.seeds_per_question
        if not pools:
            pools.append(self._draw_pool(training, count * params.training.epochs))
            if len(validation.evidence):
                pools.append(self._draw_pool(validation, _VALIDATION_SEED_COUNT))

        def get_epoch_samples(epoch: int) -> Samples:
            columns = torch.arange(epoch * count, (epoch + 1) * count)
            return self._select_samples(pools[0], columns % pools[0].samples.errors.shape[1])

        validation_samples = self._select_samples(pools[-1], slice(None if pools[1:] else 0))
        self._network = RejectorNetwork(
            validation_samples.inputs.shape[1],
            params,
            self._variant,
            self._task.create_rejector_network,
        )
        self.training_result = self._network.to(get_current_device()).fit(
            get_epoch_samples, validation_samples, self._variant
        )

    def score(self, evidence: Evidence, seeds: Seeds) -> Tensor:
        def score_batch(batch: Evidence, rows: Tensor, columns: Tensor) -> Tensor:
            inputs = [self._task.compute_photo_inputs(batch)[rows]]
            if self._variant != "no_seed":
                inputs.append(self._compute_seed_inputs(batch, rows, columns, is_training=False))
            return self._network.score(torch.cat(inputs, dim=1))

        return evidence.map_seeds(seeds, score_batch)

    def get_weights(self) -> Tensors:
        return merge_state_dicts(**{self._variant: self._network})

    def _compute_seed_inputs(
        self, evidence: Evidence, rows: Tensor, seeds: Tensor, is_training: bool
    ) -> Tensor:
        return self._task.create_seed_inputs(evidence)(rows, seeds)

    def _draw_pool(self, lesson: Lesson, max_seed_count: int) -> SeedPool:
        task, seed_count, parts = self._task, lesson.evidence.seed_count, []
        for batch in lesson.split_batches():
            draws = torch.rand(len(batch.evidence), seed_count)
            seeds = draws.topk(min(max_seed_count, seed_count)).indices.to(get_current_device())
            rows = torch.arange(len(seeds), device=seeds.device).repeat_interleave(seeds.shape[1])
            inputs = self._compute_seed_inputs(
                batch.evidence, rows, seeds.flatten(), is_training=True
            )
            targets = (
                task.find_incorrect_seeds(batch),
                batch.compute_additional_errors(task.transform_rejector_loss(batch.loss)),
                batch.compute_additional_errors(),
            )
            parts.append(
                (
                    task.compute_photo_inputs(batch.evidence),
                    inputs.unflatten(0, seeds.shape),
                    *(values.gather(1, seeds) for values in targets),
                )
            )
        photo_inputs, *samples = map(torch.cat, zip(*parts, strict=True))
        return SeedPool(photo_inputs, Samples(*samples))

    def _select_samples(self, pool: SeedPool, columns: Tensor | slice) -> Samples:
        seed_inputs, *targets = (values[:, columns] for values in vars(pool.samples).values())
        inputs = pool.photo_inputs[:, None].expand(-1, seed_inputs.shape[1], -1)
        if self._variant != "no_seed":
            inputs = torch.cat([inputs, seed_inputs], dim=2)
        return Samples(*(values.flatten(0, 1) for values in (inputs, *targets)))
