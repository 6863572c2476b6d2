"""Which of a study's seeds to show, for the paper's Figures 1, 2, 5 and 7."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from daer_core.evidence import Lesson
from daer_core.formats.score_tables import ERROR, SCORE
from daer_core.params import PLANNING_METHOD
from daer_core.report.findings import Findings
from daer_core.seeds.panel import Case, Line, Panel, try_open_photo
from daer_core.seeds.space import SeedSpace

# One row of a figure.
_RESPONSE_COUNT = 4
# A seed above this quantile of scores is rejected early, and one below the other accepted early.
_EARLY_REJECTION_RANK, _EARLY_ACCEPTANCE_RANK = 0.8, 0.5
Row = Mapping[Any, Any]


@dataclass(frozen=True)
class Gallery:
    """Draws seeds of `scores`, the study's paired table, with their responses in `lesson`."""

    seed_space: SeedSpace
    lesson: Lesson
    scores: pd.DataFrame
    findings: Findings

    def draw_responses(self) -> list[Panel]:
        """The seeds that add the most error. Ties go by id, or one class would fill the row."""
        worst = self.scores.sort_values([ERROR, "question"], ascending=False, kind="stable")
        examples = worst.drop_duplicates("photo").head(_RESPONSE_COUNT)
        return [self._draw_seed(seed) for seed in examples.to_dict("records")]

    def draw_good_and_failed(self) -> list[Panel]:
        """The clearest successes and failures of the planning method."""
        labels, baseline = self.findings["labels"], self.findings["best_baseline"]
        methods = list(dict.fromkeys(["oracle", baseline, "daer", PLANNING_METHOD]))
        ranks = self.scores.groupby("run")[[SCORE + name for name in methods]].rank(pct=True)
        planning_ranks, baseline_ranks, errors = (
            ranks[SCORE + PLANNING_METHOD],
            ranks[SCORE + baseline],
            self.scores[ERROR],
        )
        priorities = {
            "Good: harmful, and rejected early": (errors * (planning_ranks - baseline_ranks))[
                (errors > 0) & (planning_ranks > _EARLY_REJECTION_RANK)
            ],
            "Good: harmless, and accepted early": (baseline_ranks - planning_ranks)[
                (errors == 0) & (planning_ranks < _EARLY_ACCEPTANCE_RANK)
            ],
            "Failed: harmful, yet accepted early": (errors * (1 - planning_ranks))[
                (errors > 0) & (planning_ranks < _EARLY_REJECTION_RANK)
            ],
            "Failed: harmless, yet rejected early": planning_ranks[
                (errors == 0) & (planning_ranks > _EARLY_REJECTION_RANK)
            ],
        }
        panels = []
        for heading, priority in priorities.items():
            if len(priority):
                row = priority.index[int(priority.argmax())]
                seed, seed_ranks = (
                    t.loc[[row]].to_dict("records")[0] for t in (self.scores, ranks)
                )
                accepted = {labels[name]: seed_ranks[SCORE + name] for name in methods}
                panels.append(
                    replace(self._draw_seed(seed), heading=heading, accepted_coverages=accepted)
                )
        return panels

    def draw_predictions(self, example_scores: Mapping[str, pd.DataFrame]) -> list[Panel]:
        """Draw the true error of each question of `example_scores`, then each method's scores."""
        panels = []
        for question in example_scores[PLANNING_METHOD]["question"].unique():
            case = self._build_case(question, [])
            assert case.values is not None
            true_errors = (case.values - case.values[case.question["gold"]]).clip(min=0)
            case = replace(
                case, values=true_errors, max_value=float(true_errors.max()), is_estimate=True
            )
            case = replace(case, value_label=f"additional error, {self.findings['unit']}")
            panels.append(replace(self.seed_space.draw_case(case), heading="True"))
            for name, table in example_scores.items():
                predicted = replace(
                    case, values=table["score"][table["question"] == question].to_numpy()
                )
                panels.append(
                    replace(
                        self.seed_space.draw_case(predicted), heading=self.findings["labels"][name]
                    )
                )
        return panels

    def _draw_seed(self, seed: Row) -> Panel:
        panel = self.seed_space.draw_case(self._build_case(seed["question"], [seed]))
        return panel.add_lines(
            Line("additional error", f"{seed[ERROR]:.1f}"),
            Line("score", f"{seed[SCORE + PLANNING_METHOD]:.2f}"),
        )

    def _build_case(self, question: str, seeds: list[Row]) -> Case:
        lesson = self.lesson.take(self.lesson.questions["question"] == question)
        question_row, loss = lesson.questions.to_dict("records")[0], lesson.loss[0].numpy()
        return Case(
            try_open_photo(lesson.evidence.root / question_row["path"]),
            question_row,
            seeds,
            lesson.evidence.metadata,
            lesson.evidence.response["prediction"][0].numpy(),
            loss,
            float(loss.max()),
            f"error, {self.findings['unit']}",
        )
