"""Click-Here's predictions under all 2,116 seeds of a question, for the price of a few passes.

- The attention does not depend on the photo, so it is worked out once for each kind of keypoint.
- It only mixes 169 patches, so the fusion layer is applied to those, not to each seed.
- A fusion unit that is on for all seeds is linear, and goes through the heads in the same way.
  One that is always off drops out. Only units that may switch are followed seed by seed.
- Those go through the heads in bfloat16, with a bound on the rounding. Only the bins that could
  still win are worked out in float32, so the predictions are the plain pass's.

A GPU takes the first two steps alone, and then `GpuHeads`.
"""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from daer_core.evidence import Evidence, column
from daer_core.nn.devices import fetch_rows, get_fast_dtype
from daer_core.tasks.viewpoint.keypoints import GRID
from daer_core.tasks.viewpoint.published.network import (
    OBJECT_ID_OF_KIND,
    PATCHES,
    ClickHere,
    Encoding,
    compute_click_maps,
)

# Both factors and their sum are each rounded to 8 bits, and two logits are compared.
_ROUNDING = 2 * 3.1 * 2**-8
_OBJECT_BATCH_SIZE = {"cpu": 8, "cuda": 32}
_SEED_BATCH_SIZE, _QUESTION_BATCH_SIZE = 1058, 12  # on a CPU; on a GPU

# Factors are scaled to this, so that neither half overflows or vanishes in float16.
_MAX_FACTOR = 2.0**14


class Responder:
    """Predicts for all seeds of a question at once, with the weights of `network`."""

    @torch.no_grad()
    def __init__(self, network: ClickHere) -> None:
        self._network, attention = network, network.attention
        device = attention.weight.device
        on_map, on_kind = attention.weight.split(GRID.cell_count, dim=1)
        maps = compute_click_maps(torch.from_numpy(GRID.centres).to(device))
        bias = on_map @ network.of_map.bias + attention.bias
        self._of_seed = functional.linear(maps, on_map @ network.of_map.weight, bias)
        self._of_kind = (network.of_kind.weight.T + network.of_kind.bias) @ on_kind.T
        self._of_patch = network.fusion.weight[:, network.width :].contiguous()
        self._rough = get_fast_dtype(device)
        self._attention, self._heads = cache(self._compute_attention), cache(self._gather_heads)
        self._gpu_heads = cache(lambda number: GpuHeads(*self._heads(number)[:2]))

    @torch.no_grad()
    def predict_all_seeds(self, evidence: Evidence) -> Tensor:
        """[questions, 2116, 3]. Objects are encoded together, to read the weights less often."""
        device = self._of_patch.device
        results = torch.empty((len(evidence), GRID.cell_count, 3), dtype=torch.int16, device=device)
        views, view = column(evidence.questions, "view").cpu().unique(return_inverse=True)
        questions = evidence.questions[["kind"]].assign(view=view.numpy(), row=range(len(view)))
        questions["object"] = questions["kind"].map(OBJECT_ID_OF_KIND.__getitem__)
        step = _OBJECT_BATCH_SIZE[device.type]
        for start in range(0, len(views), step):
            crops = fetch_rows(evidence.features["crop"], views[start : start + step])
            units = self._compute_units(self._network.encode(crops))
            for _, same_class in questions[
                questions["view"].between(start, start + step - 1)
            ].groupby("object"):
                values = [units[index - start] for index in same_class["view"]]
                predictions = self._predict_questions(values, same_class["kind"].tolist())
                for row, prediction in zip(same_class["row"], predictions, strict=True):
                    results[row] = prediction
        return results.cpu()

    def _compute_units(self, encoding: Encoding) -> Tensor:
        """The fusion layer on each patch: [objects, units, patches]."""
        units = _multiply_transposed(encoding.patches.flatten(0, 1), self._of_patch)
        units = units.view(-1, PATCHES, self._network.width)
        # Attention sums to 1, so what all seeds share can be added to every patch.
        return units.add_(encoding.fused[:, None]).mT

    def _predict_questions(self, units: list[Tensor], kinds: list[int]) -> Iterator[Tensor]:
        """For questions on one class of object, azimuth, elevation and tilt by seed: [2116, 3]."""
        if units[0].is_cpu:
            yield from map(self._predict_screened, map(Tensor.contiguous, units), kinds)
            return
        heads = self._gpu_heads(OBJECT_ID_OF_KIND[kinds[0]])
        for start in range(0, len(kinds), _QUESTION_BATCH_SIZE):
            batch_rows = slice(start, start + _QUESTION_BATCH_SIZE)
            attention = torch.stack([self._attention(kind)[0] for kind in kinds[batch_rows]])
            yield from heads.predict_angles(
                attention, torch.stack([values.T for values in units[batch_rows]])
            )

    def _predict_screened(self, units: Tensor, kind: int) -> Tensor:
        attention, mean, axes, reach = self._attention(kind)
        weights, bias, rough_weights, longest = self._heads(OBJECT_ID_OF_KIND[kind])
        centre = units @ mean
        is_on = (centre > 0).float()[:, None]
        linear = _multiply_transposed(weights, (units * is_on).T).add_(bias[:, None])

        # relu(x) = x + relu(-x), so a unit adds to the linear part only where it has switched.
        against = units * (1 - 2 * is_on)
        may_switch = (against.amax(1) > 0) & (
            _multiply_transposed(units, axes).abs_() @ reach >= centre.abs()
        )
        unsure = may_switch.nonzero()[:, 0]
        if not len(unsure):
            return _multiply_transposed(attention, linear).view(-1, 3, 360).argmax(2)
        against, rough_weights = (t.index_select(0, unsure) for t in (against, rough_weights))
        results = []
        for batch in attention.split(_SEED_BATCH_SIZE):
            logits, switched = (
                _multiply_transposed(batch, linear),
                _multiply_transposed(batch, against).relu_(),
            )
            rough = (logits + switched.to(self._rough) @ rough_weights).view(-1, 3, 360)
            slack = _ROUNDING * longest * torch.linalg.vector_norm(switched, dim=1)
            lead = rough.sub_(rough.amax(2, keepdim=True)).add_(slack[:, None, None]).amax(0)
            bins = (lead.flatten() >= 0).nonzero()[:, 0]
            exact = logits[:, bins] + _multiply_transposed(
                switched, weights[bins].index_select(1, unsure)
            )
            heads = (bins // 360).bincount(minlength=3).tolist()
            pairs = zip(bins.split(heads), exact.split(heads, dim=1), strict=True)
            results.append(
                torch.stack([values[scores.argmax(1)] for values, scores in pairs], dim=1)
            )
        return torch.cat(results) % 360

    def _compute_attention(self, kind: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """With its mean, its principal axes, and how far any seed goes along each."""
        attention = (self._of_seed + self._of_kind[kind]).softmax(1)
        # Denormal weights would slow every product down many times.
        attention *= attention > 1e-12
        mean = attention.mean(0)
        centred = attention - mean
        axes = torch.linalg.eigh((centred.T @ centred).double()).eigenvectors.float()
        return attention, mean, axes.T.contiguous(), (centred @ axes).abs().amax(0)

    def _gather_heads(self, object_id: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The weights and bias, the weights rounded, and the largest norm of a bin's weights."""
        bins = slice(360 * object_id, 360 * (object_id + 1))
        heads = [dict(head.named_parameters()) for head in self._network.heads]
        weights, bias = (torch.cat([head[name][bins] for head in heads]) for name in heads[0])
        return weights, bias, weights.T.contiguous().to(self._rough), weights.norm(dim=1).max()


def _multiply_transposed(rows: Tensor, others: Tensor) -> Tensor:
    """`rows @ others.T`. On a CPU it runs as a convolution: PyTorch's library for those uses
    AVX-512 on AMD's processors too, and is twice as quick there as its library for matrices.
    """
    if not rows.is_cpu:
        return rows @ others.T
    as_image = rows.contiguous()[None, None].permute(0, 3, 1, 2)
    return functional.conv2d(as_image, others.contiguous()[..., None, None])[0, :, 0].T


class GpuHeads:
    """Click-Here's heads on a GPU, where choosing what to skip costs more than computing it all.

    Each factor is split in two float16 halves, which hold 22 of float32's 24 bits. Three products
    of halves on the tensor cores are several times quicker than one in float32.
    """

    def __init__(self, weights: Tensor, bias: Tensor) -> None:
        scale = _compute_scale(weights)
        self._high, self._low = _split_halves(weights.T * scale)
        self._bias = bias * scale

    def predict_angles(self, attention: Tensor, units: Tensor) -> Tensor:
        """For each question, [seeds, patches] and [patches, units] give [seeds, 3]."""
        scale = _compute_scale(units)
        high, low = _split_halves((attention @ (units * scale)).relu_().flatten(0, 1))
        logits = self._bias * scale
        for left, right in ((low, self._high), (high, self._low), (high, self._high)):
            product = torch.mm(left, right, out_dtype=torch.float32)
            logits = product.unflatten(0, (len(units), -1)).add_(logits)
        return logits.view(len(units), -1, 3, 360).argmax(3)


def _compute_scale(values: Tensor) -> Tensor:
    return _MAX_FACTOR / values.abs().amax((-2, -1), keepdim=True).clamp(min=1e-9)


def _split_halves(values: Tensor) -> tuple[Tensor, Tensor]:
    high = values.half()
    return high, torch.sub(values, high, out=torch.empty_like(high))
