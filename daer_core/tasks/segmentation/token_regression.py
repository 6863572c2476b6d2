"""The learned baseline: a click's additional error, regressed on SAM's output tokens.

It follows the idea of UncertainSAM, with ridge regression, since a study has few clicks.
"""

import torch
from torch import Tensor

from daer_core.evaluation.metrics import amae
from daer_core.evidence import Evidence, Lesson, column
from daer_core.nn.devices import fetch_rows
from daer_core.task.method import Method, Seeds
from daer_core.tasks.segmentation.ridge import solve_ridge

# The first is used where no validation click adds error.
_PENALTIES = (3000, 100, 300, 1000, 10_000, 30_000)


class TokenRegression(Method):
    """The validation clicks choose the penalty, and the final fit then includes them."""

    def fit(self, training: Lesson, validation: Lesson) -> None:
        inputs = [_read_tokens(each.evidence, each.seeds) for each in (training, validation)]
        errors = [torch.tensor(each.get_seed_errors()) for each in (training, validation)]

        def compute_validation_error(penalty: float) -> float:
            return amae(errors[1], inputs[1] @ _fit_ridge(inputs[0], errors[0], penalty))

        can_validate = len(errors[0]) and errors[1].any()
        penalty = min(_PENALTIES, key=compute_validation_error) if can_validate else _PENALTIES[0]
        self._weights = _fit_ridge(torch.cat(inputs), torch.cat(errors), penalty)

    def score(self, evidence: Evidence, seeds: Seeds) -> Tensor:
        return _read_tokens(evidence, seeds) @ self._weights


def _read_tokens(evidence: Evidence, seeds: Seeds) -> Tensor:
    """Return each seed's tokens, and a constant."""
    cells = evidence.rows_of(seeds), column(seeds, "seed")
    tokens = fetch_rows(evidence.response["tokens"], *cells).cpu().double()
    return torch.column_stack([tokens, torch.ones(len(tokens))])


def _fit_ridge(inputs: Tensor, errors: Tensor, penalty: float) -> Tensor:
    return solve_ridge(inputs.T @ inputs, inputs.T @ errors, penalty)
