"""The prior over a question's gold seed, given the photo alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from daer_core.evidence import Evidence, Lesson
from daer_core.nn.devices import Tensors, fetch_rows, get_current_device
from daer_core.nn.layers import Standardize, build_mlp, load_module, merge_state_dicts
from daer_core.nn.training import train_network
from daer_core.params import MlpConfig

# The start of the names that `GoldPrior.precompute_predictions` returns.
PRECOMPUTED = "precomputed"


class GoldPrior(ABC):
    """P(gold | photo), and the expected cost of a seed given each possible gold seed.

    It holds no weights of its own: one object serves those of every fold.

    Attributes:
        response_entries: The entries of the response that `predict` reads.
        searches_once: Whether one prior of the ensemble searches for a shortlist of repairs, among
            which all then choose. That is faster where costs are slow to compute.
    """

    response_entries: ClassVar[tuple[str, ...]] = ("prediction",)
    searches_once: ClassVar[bool] = False

    @abstractmethod
    def fit(self, lesson: Lesson) -> Tensors:
        """Train on `lesson`, and return the weights.

        The lesson has a response and losses only if `TaskSpec.prior_reads_response` is set.
        """

    def fine_tune(self, weights: Tensors, lesson: Lesson) -> Tensors:
        """Like `fit`, but continue from the `weights` that `fit` learned from the training list.

        It is called only if `TaskSpec.has_base_prior` is set.
        """
        return self.fit(lesson)

    def precompute_predictions(self, weights: Tensors, evidence: Evidence) -> Tensors:
        """Return tensors to store among the `weights`, which speed up `predict` on `evidence`."""
        return {}

    @abstractmethod
    def predict(self, weights: Tensors, evidence: Evidence) -> Tensors:
        """Return tensors with a row for each question of `evidence`.

        `gold` holds log-probabilities as [questions, columns], normalized over the candidates.
        A column beyond those is an answer's, and counts only together with that answer; no other
        column may depend on it. Other entries are for `compute_costs` and the noise model.
        """

    @abstractmethod
    def compute_costs(self, prior: Tensors, rows: Tensor, seeds: Tensor, golds: Tensor) -> Tensor:
        """Return the expected additional error of each seed, as [cases, seeds, golds].

        Args:
            prior: From `predict`.
            rows: Each case's row in `prior`.
            seeds: The columns whose output would be used, as [cases, seeds].
            golds: The columns that could be gold, as [cases, golds].
        """


@dataclass(frozen=True)
class CorrectnessPrior(GoldPrior):
    """The default prior: a classifier of correct seeds on the response's `inputs`.

    The prediction under a likely seed stands in for the label, so the task's own loss gives the
    cost matrix.

    Attributes:
        params: The classifier's size and training.
        find_incorrect_seeds: `Task.find_incorrect_seeds`.
        compute_loss: `Task.compute_loss`.
    """

    response_entries = ("prediction", "inputs")

    params: MlpConfig
    find_incorrect_seeds: Callable[[Lesson], Tensor]
    compute_loss: Callable[[Tensor, Tensor], Tensor]

    def fit(self, lesson: Lesson) -> Tensors:
        inputs, is_correct = _gather_inputs(lesson.evidence), ~self.find_incorrect_seeds(lesson)
        standardize, network = self._build_network(inputs)
        standardize.fit_statistics(inputs)

        def compute_batch_loss(rows: Tensor) -> Tensor:
            logits = network(inputs[rows])[..., 0]
            return functional.binary_cross_entropy_with_logits(logits, is_correct[rows].float())

        train_network(network, compute_batch_loss, len(inputs), self.params.training, "gold prior")
        return merge_state_dicts(prior=network)

    @torch.no_grad()
    def predict(self, weights: Tensors, evidence: Evidence) -> Tensors:
        inputs = _gather_inputs(evidence)
        odds = load_module(self._build_network(inputs)[1], weights, "prior")(inputs)[..., 0]
        gold = functional.logsigmoid(odds)
        gold = gold - gold[:, : _count_candidates(evidence)].logsumexp(1, keepdim=True)
        return {"odds": odds, "gold": gold, "outputs": evidence.response["prediction"]}

    def compute_costs(self, prior: Tensors, rows: Tensor, seeds: Tensor, golds: Tensor) -> Tensor:
        outputs, truths = (
            fetch_rows(prior["outputs"], rows[:, None], columns).cpu() for columns in (seeds, golds)
        )
        losses = [torch.as_tensor(self.compute_loss(o, truths)) for o in outputs.split(1, dim=1)]
        gold_losses = torch.as_tensor(self.compute_loss(truths, truths))
        costs = torch.stack(losses, dim=1) - gold_losses[:, None]
        return costs.float().clamp(min=0).to(rows.device)

    def _build_network(self, inputs: Tensor) -> tuple[Standardize, nn.Module]:
        standardize = Standardize(inputs.shape[-1])
        layers = build_mlp(inputs.shape[-1], self.params.width, 1, self.params.dropout)
        return standardize, nn.Sequential(standardize, layers).to(get_current_device())


def summarize_inputs(evidence: Evidence) -> Tensor:
    """Return the mean, minimum and maximum of the response's `inputs` over the candidates."""
    inputs = evidence.response["inputs"][:, : _count_candidates(evidence)]
    return torch.cat([inputs.mean(1), inputs.amin(1), inputs.amax(1)], dim=1)


def _count_candidates(evidence: Evidence) -> int:
    """The number of a response's columns that do not depend on the answers given."""
    return int(evidence.metadata.get("candidates", evidence.seed_count))


def _gather_inputs(evidence: Evidence) -> Tensor:
    inputs = evidence.response["inputs"]
    summary = summarize_inputs(evidence)[:, None].expand(-1, inputs.shape[1], -1)
    return torch.cat([inputs, summary], dim=2).to(get_current_device())
