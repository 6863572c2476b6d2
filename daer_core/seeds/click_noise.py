"""How a click deviates from the point that it aims at."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from daer_core.nn.devices import Tensors, get_current_device
from daer_core.nn.optimizers import minimize_lbfgs
from daer_core.seeds.grid import Grid
from daer_core.seeds.noise import LabeledAnswers, NoiseModel

# Standard deviations of a careful, a rough and a poor click, as shares of the box.
_INITIAL_SPREADS = (0.02, 0.05, 0.12)
_SPREAD_COUNT = len(_INITIAL_SPREADS)
# An exponent on the prior. It starts below 1, since trained priors are overconfident.
_INITIAL_SHARPNESS = 0.8
# The initial parameters weigh as much as this many clicks.
_PSEUDO_CLICKS = 20
# Beyond this squared z-score, the exponentials are denormal and slow.
_MAX_SQUARED_DISTANCE = 60
# The exponent stays within a factor of 8 of its initial value.
_SHARPNESS_RANGE = math.log(8)
# Chebyshev nodes on that range. A polynomial through them stands for a map's normalizer.
_NODES = torch.cos((torch.arange(11, dtype=torch.float64) + 0.5) * math.pi / 11)


@dataclass(frozen=True)
class ClickNoiseModel(NoiseModel):
    """A click is near gold (three Gaussians), or else on one of the prior's maps, or anywhere.

    The first map is the prior over gold. A prior may give `maps` [questions, maps, cells] that
    add distractors, such as the opposite keypoint. Gold is on the first map, unless the prior
    mistook a distractor for it. A click can be on the first map while gold is elsewhere, since
    a photo that misleads the prior misleads people too.

    Attributes:
        grid: The candidates.
        click_shares: Initial mixture weights of the three Gaussians, each map, and uniform noise.
        gold_shares: Initial mixture weights of gold on each map, and of gold anywhere.
    """

    grid: Grid
    click_shares: tuple[float, ...] = (0.3, 0.3, 0.1, 0.2, 0.1)
    gold_shares: tuple[float, ...] = (0.98, 0.02)

    def get_initial_parameters(self) -> Tensors:
        initial = {
            "spreads": _INITIAL_SPREADS,
            "click_shares": self.click_shares,
            "gold_shares": self.gold_shares,
            "sharpness": (_INITIAL_SHARPNESS,),
        }
        device = get_current_device()
        return {name: torch.tensor(values, device=device).log() for name, values in initial.items()}

    def fit(self, groups: Iterable[LabeledAnswers]) -> Tensors:
        initial, side = self.get_initial_parameters(), self.grid.side
        parameters = {name: value.clone().requires_grad_() for name, value in initial.items()}
        clicks, golds = [], []
        for group in groups:
            maps, all_rows = _get_maps(group.prior), torch.arange(len(group.gold))
            on_maps = _read_maps(maps, group.rows, group.seeds)
            clicks.append((group.seeds, group.gold[group.rows], on_maps))
            on_gold = _read_maps(maps, all_rows, group.gold)[:, 1:]
            golds.append((maps[all_rows, 0, group.gold], _fit_normalizers(maps[:, 0]), on_gold))
        seeds, targets, click_on_maps = (torch.cat(parts) for parts in zip(*clicks, strict=True))
        log_priors, normalizers, gold_on_maps = map(torch.cat, zip(*golds, strict=True))

        def compute_mixture_loss(likelihoods: Tensor, shares: str, scales: str) -> Tensor:
            weights = parameters[shares].log_softmax(0)
            drift = (parameters[scales] - initial[scales]).square().mean() / 2
            penalty = _PSEUDO_CLICKS * (drift - initial[shares].exp() @ weights)
            log_likelihood = (likelihoods @ weights.exp()).log().sum()
            return (penalty - log_likelihood) / (len(likelihoods) + _PSEUDO_CLICKS)

        def compute_click_loss() -> Tensor:
            kernels = self._compute_kernels(parameters).flatten(1)
            vertical = kernels.index_select(1, targets // side * side + seeds // side)
            horizontal = kernels.index_select(1, targets % side * side + seeds % side)
            likelihoods = torch.cat([(vertical * horizontal).T, click_on_maps], dim=1)
            return compute_mixture_loss(likelihoods, "click_shares", "spreads")

        def compute_position() -> Tensor:
            return ((parameters["sharpness"] - initial["sharpness"]) / _SHARPNESS_RANGE).clamp(
                -1, 1
            )

        def compute_gold_loss() -> Tensor:
            position = compute_position()
            sharpness = (initial["sharpness"] + _SHARPNESS_RANGE * position).exp()
            powers = torch.cat([position.double() ** power for power in range(len(_NODES))])
            sharpened = (sharpness * log_priors - (normalizers @ powers).float()).exp()
            likelihoods = torch.column_stack([sharpened, gold_on_maps])
            return compute_mixture_loss(likelihoods, "gold_shares", "sharpness")

        minimize_lbfgs([parameters["spreads"], parameters["click_shares"]], compute_click_loss)
        minimize_lbfgs([parameters["sharpness"], parameters["gold_shares"]], compute_gold_loss)
        parameters["sharpness"] = initial["sharpness"] + _SHARPNESS_RANGE * compute_position()
        return {name: value.detach() for name, value in parameters.items()}

    def compute_prior(self, parameters: Tensors, prior: Tensors, rows: Tensor) -> Tensor:
        distinct_rows, inverse = rows.unique(return_inverse=True)
        maps, shares = _get_maps(prior)[distinct_rows], parameters["gold_shares"].softmax(0)
        mixture = shares[0] * (maps[:, 0] * parameters["sharpness"].exp()).softmax(1)
        mixture += shares[1:-1] @ maps[:, 1:].exp() + shares[-1] / self.grid.cell_count
        return mixture[inverse]

    def compute_on_target(
        self, parameters: Tensors, prior: Tensors, rows: Tensor, seeds: Tensor
    ) -> Tensor:
        kernels = self._compute_kernels(parameters).permute(2, 1, 0)
        shares = parameters["click_shares"].softmax(0)[:_SPREAD_COUNT]
        vertical, horizontal = kernels[seeds // self.grid.side], kernels[seeds % self.grid.side]
        return ((vertical * shares) @ horizontal.mT).flatten(2)

    def compute_outlier(
        self, parameters: Tensors, prior: Tensors, rows: Tensor, seeds: Tensor
    ) -> Tensor:
        shares = parameters["click_shares"].softmax(0)[_SPREAD_COUNT:]
        return _read_maps(_get_maps(prior), rows[:, None], seeds) @ shares

    def get_outlier_rate(self, parameters: Tensors) -> float:
        return float(parameters["click_shares"].softmax(0)[_SPREAD_COUNT:].sum())

    def _compute_kernels(self, parameters: Tensors) -> Tensor:
        """P(clicked line | gold line) along one axis, as [spreads, gold, click]."""
        lines = torch.arange(self.grid.side, device=parameters["spreads"].device) / self.grid.side
        distances = (lines - lines[:, None]) / parameters["spreads"].exp()[:, None, None]
        return torch.softmax(-distances.square().clamp(max=_MAX_SQUARED_DISTANCE) / 2, dim=2)


def _get_maps(prior: Tensors) -> Tensor:
    return prior["maps"] if "maps" in prior else prior["gold"][:, None]


def _fit_normalizers(maps: Tensor) -> Tensor:
    """The coefficients of log(sum(map ** sharpness)), as a polynomial on the range of `_NODES`."""
    peaks = maps.amax(1, keepdim=True)
    shifted, columns = maps - peaks, []
    for sharpness in (_INITIAL_SHARPNESS * (_SHARPNESS_RANGE * _NODES).exp()).tolist():
        total = (sharpness * shifted).clamp_(min=-_MAX_SQUARED_DISTANCE).exp_().sum(1)
        columns.append(total.double().log() + sharpness * peaks[:, 0])
    interpolation: Tensor = torch.linalg.vander(_NODES).inverse().T
    return torch.stack(columns, dim=1) @ interpolation.to(maps.device)


def _read_maps(maps: Tensor, rows: Tensor, cells: Tensor) -> Tensor:
    """The probability of each cell under each map, and under a uniform one."""
    probabilities = maps[rows, :, cells].exp()
    uniform = torch.full_like(probabilities[..., :1], 1 / maps.shape[2])
    return torch.cat([probabilities, uniform], dim=-1)
