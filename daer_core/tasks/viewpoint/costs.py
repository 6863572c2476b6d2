"""The expected error that one click adds to another, against the poses that the other implies."""

from functools import lru_cache

import torch
from torch import Tensor

from daer_core.methods.fusion import pad_answers
from daer_core.nn.devices import Tensors, fetch_rows
from daer_core.tasks.viewpoint import rotations
from daer_core.tasks.viewpoint.keypoints import GRID

# The implied pose changes slowly across the box, so it is taken on a coarse, symmetric grid.
_COARSE_LINES = torch.tensor([2, 8, 14, 20, 25, 31, 37, 43])
COARSE_CELLS = _COARSE_LINES[:, None] * GRID.side + _COARSE_LINES
_NEAREST_LINE = (torch.arange(GRID.side)[:, None] - _COARSE_LINES).abs().argmin(1)
_COARSE_INDEX_OF_CELL = (_NEAREST_LINE[:, None] * len(_COARSE_LINES) + _NEAREST_LINE).flatten()
# A dozen poses miss rare ones, so a tenth of the cost is half the distance between the outputs.
_SAMPLED_WEIGHT, _DISTANCE_WEIGHT = 0.9, 0.05
_DEGREES_PER_HALF_ANGLE = 360 / torch.pi


def compute_click_costs(prior: Tensors, rows: Tensor, seeds: Tensor, golds: Tensor) -> Tensor:
    """`GoldPrior.compute_costs`, from the prior's `outputs` and `poses`.

    Golds are grouped by their coarse cell, which is the last dimension. A cell's poses then
    broadcast over its golds, and every operation runs along contiguous rows.
    """
    distinct_golds = golds[:1] if golds.stride(0) == 0 else golds
    table, positions = _group_golds(distinct_golds.cpu().numpy().tobytes())
    # Adjacent cases of one question share the losses under gold, which are most of the work.
    questions, cases = rows.unique_consecutive(return_inverse=True)
    outputs = fetch_rows(prior["outputs"], questions)
    # These two are [4, golds of a cell or poses, questions, coarse cells].
    gold_outputs, poses = (
        rotations.to_quaternions(angles).movedim(3, 0)
        for angles in (
            outputs[:, table.to(rows.device)].transpose(0, 1),
            prior["poses"][questions].movedim(2, 0),
        )
    )
    gold_losses = poses[0, :, None] * gold_outputs[0]
    for axis in range(1, 4):
        gold_losses.addcmul_(poses[axis, :, None], gold_outputs[axis])
    gold_losses = rotations.products_to_half_angles(gold_losses)
    if len(questions) < len(rows):
        gold_losses, gold_outputs, poses = (
            values.index_select(2, cases) for values in (gold_losses, gold_outputs, poses)
        )

    used = rotations.to_quaternions(outputs[cases[:, None], seeds])
    losses, distances = (
        rotations.compute_half_angle_table(used, others.movedim(2, 0).flatten(2)).unflatten(
            2, (-1, COARSE_CELLS.numel())
        )
        for others in (poses, gold_outputs)
    )
    excess = _sum_excess(losses.permute(2, 1, 0, 3), gold_losses).movedim(2, 0)
    costs = distances.mul_(_DISTANCE_WEIGHT * _DEGREES_PER_HALF_ANGLE)
    costs.add_(excess, alpha=_SAMPLED_WEIGHT * _DEGREES_PER_HALF_ANGLE / len(gold_losses))
    positions = positions.to(rows.device).view(-1, 1, golds.shape[1]).expand(*seeds.shape, -1)
    return torch.gather(costs.flatten(2), 2, positions)


def _sum_excess(losses: Tensor, gold_losses: Tensor) -> Tensor:
    """From [poses, seeds, ...] and [poses, golds, ...] to the excess as [seeds, golds, ...]."""
    total = losses.new_zeros(losses.shape[1], *gold_losses.shape[1:])
    gold_total, larger = torch.zeros_like(gold_losses[0]), torch.empty_like(total)
    # The excess is the larger loss less gold's, which takes fewer passes than a clamp.
    for loss, gold_loss in zip(losses, gold_losses, strict=True):
        total += torch.maximum(loss[:, None], gold_loss, out=larger)
        gold_total += gold_loss
    return total.sub_(gold_total)


@lru_cache(maxsize=4)
def _group_golds(golds: bytes) -> tuple[Tensor, Tensor]:
    """The int64 `golds` as a padded table [golds, coarse cells], and each one's index in it."""
    values = torch.frombuffer(bytearray(golds), dtype=torch.int64)
    cells, inverse = values.unique(return_inverse=True)
    table = pad_answers(_COARSE_INDEX_OF_CELL[cells], cells, COARSE_CELLS.numel()).T.contiguous()
    # The padding sorts first.
    positions = table.flatten().argsort()[-len(cells) :]
    return table.clamp(min=0), positions[inverse]
