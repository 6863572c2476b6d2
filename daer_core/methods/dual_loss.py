"""DAER's loss and score (the paper's section 3.2), on any network's outputs.

Column 0 of the outputs is the logit of "this seed is incorrect". The other columns are logits
over bins of additional error, and learn from incorrect seeds alone:

    loss  = BCE(incorrect) + incorrect x CE(bin)
    score = P(incorrect) x E[additional error | incorrect]
"""

from torch import Tensor
from torch.nn import functional


def compute_correctness_loss(outputs: Tensor, incorrect: Tensor) -> Tensor:
    """Binary cross-entropy of the first column of `outputs` against `incorrect`."""
    return functional.binary_cross_entropy_with_logits(outputs[:, 0], incorrect.to(outputs.dtype))


def compute_regression_loss(outputs: Tensor, bins: Tensor, counted: Tensor | float = 1.0) -> Tensor:
    """Cross-entropy of the other `outputs` against `bins`, with each row weighted by `counted`."""
    return (functional.cross_entropy(outputs[:, 1:], bins, reduction="none") * counted).mean()


def dual_loss(outputs: Tensor, incorrect: Tensor, bins: Tensor) -> Tensor:
    """With no opinion on anything, an incorrect seed costs log 2 + log(bins):

    >>> import torch
    >>> round(float(dual_loss(torch.zeros(1, 5), torch.tensor([True]), torch.tensor([2]))), 4)
    2.0794
    """
    return compute_correctness_loss(outputs, incorrect) + compute_regression_loss(
        outputs, bins, incorrect
    )


def compute_expected_error(outputs: Tensor, bin_errors: Tensor) -> Tensor:
    """The mean of `bin_errors` under the distribution over bins in `outputs`."""
    return outputs[:, 1:].softmax(1) @ bin_errors


def daer_score(outputs: Tensor, bin_errors: Tensor) -> Tensor:
    """P(incorrect) x E[error | incorrect] from `outputs`, given each bin's mean `bin_errors`."""
    return outputs[:, 0].sigmoid() * compute_expected_error(outputs, bin_errors)
