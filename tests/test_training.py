"""The optimizers and layers that stand in for PyTorch's own."""

import pytest
import torch

from daer_core.nn.layers import Dropout, compute_confidence_scores, compute_softmax
from daer_core.nn.optimizers import Adam, minimize_lbfgs
from daer_core.params import TrainingConfig


@pytest.mark.parametrize(
    ("name", "reference"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)]
)
def test_adam_takes_the_steps_of_torch_optim(name, reference):
    config = TrainingConfig(
        epochs=1, batch_size=1, learning_rate=0.1, weight_decay=0.3, optimizer=name
    )
    actual, expected = ([torch.ones(3, requires_grad=True) for _ in range(2)] for _ in range(2))
    optimizer, torch_optimizer = Adam(actual, config), reference(expected, 0.1, weight_decay=0.3)
    for step in range(5):
        for weights in (actual, expected):
            # The second weight has a gradient in odd steps alone.
            (sum(weights[: 1 + step % 2]) - torch.arange(3)).square().sum().backward()
        optimizer.step(0.1)
        torch_optimizer.step()
        torch_optimizer.zero_grad()
    torch.testing.assert_close(actual, expected)


def test_lbfgs_finds_the_minimum_of_the_rosenbrock_function():
    x, y, unused = (torch.zeros(1, requires_grad=True) for _ in range(3))
    minimize_lbfgs([x, y, unused], lambda: ((2 - x) ** 2 + 5 * (y - x**2) ** 2).sum())
    assert [x.item(), y.item(), unused.item()] == pytest.approx([2, 4, 0], abs=1e-2)


def test_dropout_masks_have_the_share_and_are_uncorrelated():
    torch.manual_seed(0)
    dropout, ones = Dropout(0.25), torch.ones(200, 500)
    masks = torch.stack([dropout(ones).flatten() for _ in range(20)])
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert masks.mean(1).tolist() == pytest.approx([1] * 20, abs=0.01)
    assert (masks.corrcoef() - torch.eye(20)).abs().max() < 0.02
    assert dropout.eval()(ones) is ones


def test_softmax_and_entropy_agree_with_torch():
    logits = 30 * torch.randn(50, 9, generator=torch.Generator().manual_seed(0))
    expected = torch.distributions.Categorical(logits=logits)
    probabilities, scores = compute_confidence_scores(logits)
    torch.testing.assert_close(probabilities, expected.probs)
    torch.testing.assert_close(scores["entropy"], expected.entropy())
    torch.testing.assert_close(scores["softmax"], -expected.logits.amax(1))
    torch.testing.assert_close(compute_softmax(logits), expected.probs)
