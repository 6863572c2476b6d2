"""The counterfactual score. Given the response, only the gold seed is unknown:

    score(s) = sum over seeds g of P(g is gold | photo, s) x (the error that s adds to g's)

The task's gold prior and its seed space's noise model give the posterior, and the prior gives
the costs. Inner folds calibrate the sum. The same posterior fuses and repairs answers.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from daer_core.evidence import Evidence, Lesson, column
from daer_core.methods.calibration import UNCALIBRATED, apply_calibration, fit_calibration
from daer_core.methods.decision import Decision, make_decisions
from daer_core.methods.fusion import (
    INITIAL_REPEAT_RATE,
    NO_ANSWER,
    Likelihoods,
    fit_repeat_rate,
    pad_answers,
)
from daer_core.methods.posterior import REPEAT_RATE, Posterior
from daer_core.nn.devices import Tensors, map_batches
from daer_core.nn.layers import strip_prefix
from daer_core.seeds.noise import LabeledAnswers
from daer_core.task.base import Task
from daer_core.task.method import Method, Seeds

# The cases of one step, times the candidate seeds. This keeps the sums in a CPU's cache.
_SUM_BATCH_ELEMENTS = 2**16
# The same, times options times anchors.
_DECISION_BATCH_ELEMENTS = 2**19
# A repair must be expected to gain this share of the largest loss, or the person's seed stays.
_MIN_GAIN_SHARE = 0.002
# Further answers to one question would let a few crowded photos decide the repeat rate.
_MAX_REPEAT_COUNT = 3
# No seed is known to be harmless; this also keeps logarithms finite.
_EPSILON = 1e-9
# The p-norm of the soft clamp. At 8, a score of half the maximum loss moves by under 0.1%.
_SOFT_CLAMP_POWER = 8


class Counterfactual(Method):
    """The expected additional error under the posterior over gold.

    Args:
        task: The source of the gold prior, the noise model and the maximum loss.
        prior_weights: Weights for each inner fold, trained on neither it nor the scored fold.
        experts: Questions that experts settled. Those of the inner folds teach the noise model.
            Most were chosen for being hard, so they calibrate nothing.
    """

    def __init__(
        self, task: Task[Any], prior_weights: Mapping[int, Tensors], experts: Lesson | None = None
    ) -> None:
        self._experts = experts
        self._task, self.prior_weights = task, prior_weights
        self.gold_prior, self.space = task.create_gold_prior(), task.seed_space
        self.noise_model = self.space.noise_model
        self.noise_parameters = self.noise_model.get_initial_parameters()
        self.noise_parameters[REPEAT_RATE] = torch.tensor([INITIAL_REPEAT_RATE])
        self.calibration = UNCALIBRATED

    def select_validation(self, questions: pd.DataFrame) -> NDArray[np.bool_]:
        """Hold out nothing: each inner fold is already unseen by its prior."""
        return np.zeros(len(questions), bool)

    def fit(self, training: Lesson, validation: Lesson) -> None:
        if not training.questions["fold"].isin(self.prior_weights).any():
            return
        lessons = [training] if self._experts is None else [training, self._experts]
        labeled = chain.from_iterable(map(self._label_answers, lessons))
        self.noise_parameters |= self.noise_model.fit(group for _, group in labeled)

        # The priors are predicted again, since all questions' maps would not fit in memory.
        held_out, repeats = [], []
        for lesson, group in self._label_answers(training):
            scores = self.compute_expected_errors(group.prior, group.rows, group.seeds)
            seeds = lesson.seeds.assign(score=scores.cpu().numpy(), error=lesson.get_seed_errors())
            held_out.append(select_best_marks(seeds))
            repeats.append(self._evaluate_repeats(lesson.evidence, held_out[-1], group))
        self.noise_parameters[REPEAT_RATE] = torch.tensor([fit_repeat_rate(repeats)])
        # Plans keep a question's best-scored seed, so those are the scores to calibrate.
        best = pd.concat(held_out).sort_values("score").drop_duplicates(["question", "seeder"])
        self.calibration = fit_calibration(column(best, "score"), column(best, "error"))

    def score(self, evidence: Evidence, seeds: Seeds) -> Tensor:
        return evidence.map_seeds(
            seeds, lambda batch, *cells: self.score_answers(self.predict_priors(batch), *cells)
        )

    def score_answers(self, priors: Sequence[Tensors], rows: Tensor, seeds: Tensor) -> Tensor:
        """Return the score of `seeds` that each alone answer the `rows` of `priors`."""
        sums = [self.compute_expected_errors(prior, rows, seeds) for prior in priors]
        return self._calibrate_sums(torch.stack(sums).double().mean(0))

    def compute_outlier_ratios(
        self, priors: Sequence[Tensors], rows: Tensor, seeds: Tensor
    ) -> Tensor:
        """Like `score_answers`, but return how much likelier each seed is as an outlier."""
        posteriors = (self.create_posterior(prior, rows, seeds[:, None]) for prior in priors)
        ratios = torch.stack([posterior.compute_outlier_ratios() for posterior in posteriors])
        return ratios.double().reciprocal().mean(0).reciprocal()

    @torch.no_grad()
    def decide(
        self,
        priors: Sequence[Tensors],
        answers: Tensor,
        subsets: Sequence[Tensor],
        repair: Sequence[bool],
        outlier_scales: Tensor | None = None,
    ) -> list[Decision]:
        """Fuse answers, choose the seed to use, and value one more answer.

        Args:
            priors: From `predict_priors`.
            answers: The questions' seeds as [questions, answers], padded with `NO_ANSWER`.
            subsets: Masks of the `answers` that count. They share the costly part of the work.
            repair: Whether a seed that nobody gave may replace the answers.
            outlier_scales: As `Posterior` takes them, where annotators are known.

        Returns:
            A decision on all questions for each of `subsets`, and within that each of `repair`.
        """
        min_gain = _MIN_GAIN_SHARE * self._task.info.max_loss
        min_gains = [min_gain if is_allowed else torch.inf for is_allowed in repair]
        option_count = len(self.space.group_candidates()[0]) + answers.shape[1]
        step = max(1, _DECISION_BATCH_ELEMENTS // option_count**2)

        def decide_rows(rows: Tensor) -> list[Decision]:
            given = answers[rows]
            posteriors = [self.create_posterior(prior, rows, given) for prior in priors]
            if outlier_scales is not None:
                scales = outlier_scales[rows]
                posteriors = [replace(each, outlier_scales=scales) for each in posteriors]
            masks = [mask[rows] & (given != NO_ANSWER) for mask in subsets]
            return make_decisions(self.gold_prior, posteriors, masks, min_gains)

        chunks = torch.arange(len(answers), device=answers.device).split(step)
        parts = map_batches(decide_rows, chunks, answers.device)
        decisions = map(Decision.concatenate, zip(*parts, strict=True))
        return [
            replace(d, score=self._calibrate_sums(d.score.double() + _EPSILON)) for d in decisions
        ]

    def predict_priors(self, evidence: Evidence) -> list[Tensors]:
        """Return each prior's predictions for `evidence`, which should be a bounded batch."""
        return [self.gold_prior.predict(each, evidence) for each in self.prior_weights.values()]

    def create_posterior(self, prior: Tensors, rows: Tensor, answers: Tensor) -> Posterior:
        """Return the posterior for the `answers` [cases, answers] to the `rows` of `prior`."""
        return Posterior(self.space, self.noise_parameters, prior, rows, answers)

    @torch.no_grad()
    def compute_expected_errors(self, prior: Tensors, rows: Tensor, seeds: Tensor) -> Tensor:
        """Return the uncalibrated score of `seeds` that each alone answer the `rows` of `prior`."""
        step = max(1, _SUM_BATCH_ELEMENTS // prior["gold"].shape[1])

        def sum_costs(start: int) -> Tensor:
            batch, answers = rows[start : start + step], seeds[start : start + step, None]
            posterior = self.create_posterior(prior, batch, answers)
            masses = posterior.compute_masses(answers != NO_ANSWER).sum(1)
            cases = batch, answers, posterior.golds
            if self.space.is_enumerable and (batch == batch[0]).all():
                # One question's seeds are one case, in which they share all work on the golds.
                cases = batch[:1], answers.T, posterior.golds[:1]
            costs = self.gold_prior.compute_costs(prior, *cases).flatten(0, 1)
            return (masses * costs.clamp(min=0)).sum(1)

        sums = map_batches(sum_costs, range(0, len(rows), step), rows.device)
        return torch.cat([torch.zeros(0, device=rows.device), *sums]) + _EPSILON

    def reset_noise_model(self) -> "Counterfactual":
        """Return a copy with the same priors, and nothing that was fitted to the study's crowd."""
        return Counterfactual(self._task, self.prior_weights)

    def select_prior(self, fold: int) -> "Counterfactual":
        """Return a copy with only the prior that has not seen the inner `fold`."""
        method = Counterfactual(self._task, {fold: self.prior_weights[fold]})
        return method.load_weights(self.get_weights())

    def get_weights(self) -> Tensors:
        """Return what `fit` learned."""
        noise = {f"noise_model.{name}": value for name, value in self.noise_parameters.items()}
        return noise | {"calibration": self.calibration}

    def load_weights(self, weights: Tensors) -> Self:
        """Restore the `weights` that `get_weights` returned."""
        self.noise_parameters = strip_prefix(weights, "noise_model")
        self.calibration = weights["calibration"]
        return self

    def _label_answers(self, lesson: Lesson) -> Iterator[tuple[Lesson, LabeledAnswers]]:
        """Yield batches of `lesson`, each with the prior that has not seen its fold."""
        count = self.space.candidate_count
        for fold, weights in self.prior_weights.items():
            for batch in lesson.take(lesson.questions["fold"] == fold).split_batches():
                rows, seeds = batch.evidence.rows_of(batch.seeds), column(batch.seeds, "seed")
                gold = column(batch.questions, "gold")
                group = LabeledAnswers(
                    self.gold_prior.predict(weights, batch.evidence.drop_labels()),
                    gold.where((gold >= 0) & (gold < count), batch.loss[:, :count].argmin(1)),
                    rows,
                    seeds,
                    ~self._task.find_incorrect_seeds(batch)[rows, seeds],
                    batch.loss,
                )
                yield batch, group

    def _evaluate_repeats(
        self, evidence: Evidence, answers: Seeds, group: LabeledAnswers
    ) -> Likelihoods:
        """The likelihoods under gold, for the questions that have several `answers`."""
        answers = answers[answers.duplicated("question", keep=False)]
        answers = answers.groupby("question").head(_MAX_REPEAT_COUNT)
        rows, cases = evidence.rows_of(answers).unique(return_inverse=True)
        seeds = pad_answers(cases, column(answers, "seed"), len(rows))
        likelihoods = Likelihoods.compute(
            self.noise_model, self.noise_parameters, group.prior, rows, seeds
        )
        return likelihoods.select_targets(group.gold[rows])

    def _calibrate_sums(self, sums: Tensor) -> Tensor:
        scores = apply_calibration(sums, self.calibration)
        # Monotonic soft clamp to `max_loss`.
        excess = (scores / self._task.info.max_loss) ** _SOFT_CLAMP_POWER
        return scores / (1 + excess) ** (1 / _SOFT_CLAMP_POWER)


def select_best_marks(seeds: Seeds) -> Seeds:
    """Return a row for each answer among scored `seeds`: of several marks, the best-scored."""
    if "assignment" not in seeds:
        return seeds
    ranked = seeds.reset_index(drop=True).sort_values("score", kind="stable")
    return seeds.iloc[ranked.drop_duplicates(["question", "assignment"]).index.sort_values()]
