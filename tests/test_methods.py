import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import daer_core
from benchmarks._workspaces import StoredTask
from daer_core.methods.calibration import apply_calibration, fit_calibration
from daer_core.methods.counterfactual import Counterfactual
from daer_core.methods.posterior import Posterior
from daer_core.params import MlpConfig, TrainingConfig
from daer_core.seeds.click_noise import ClickNoiseModel
from daer_core.seeds.grid import Grid
from daer_core.seeds.noise import LabeledAnswers
from daer_core.study.runs import split_by_fold
from daer_core.task.method import fit_method, score_without_labels
from daer_core.tasks.scene import ensembles
from daer_core.tasks.scene import model as scene_network
from daer_core.tasks.viewpoint import rotations
from daer_core.tasks.viewpoint.keypoints import GRID
from daer_core.tasks.viewpoint.model import ViewpointNetwork
from daer_core.tasks.viewpoint.prior import Locator
from daer_core.tasks.viewpoint.space import KeypointSpace
from pipelines.workspace.base import Workspace


def test_the_regression_loss_counts_on_incorrect_seeds_alone():
    outputs = torch.tensor([[0.0, 0, math.log(3)], [math.log(4), 5, -5]], requires_grad=True)
    loss = daer_core.dual_loss(outputs, torch.tensor([True, False]), torch.tensor([1, 1]))
    assert loss.item() == pytest.approx((math.log(2) + math.log(4 / 3) + math.log(5)) / 2)
    loss.backward()
    assert outputs.grad[1, 1:].tolist() == [0, 0]
    score = daer_core.daer_score(outputs, torch.tensor([0.0, 8]))[0]
    assert score.item() == pytest.approx(0.5 * 0.75 * 8)


def test_the_response_is_the_plain_pass_for_every_seed(built_workspace):
    torch.manual_seed(0)
    head = MlpConfig(
        width=8, dropout=0.5, training=TrainingConfig(epochs=1, batch_size=1, learning_rate=1)
    )
    network = ViewpointNetwork(head, 5, 16, 6).eval()
    summary, patches, kind = torch.randn(1, 5), torch.randn(1, 16, 6), torch.tensor([7])
    seeds = torch.arange(GRID.cell_count)
    copies = (values.expand(len(seeds), *values.shape[1:]) for values in (summary, patches, kind))
    response = network.respond(network.encode(summary, patches), kind)[0]
    torch.testing.assert_close(response, network(*copies, seeds), atol=1e-4, rtol=1e-4)
    few = seeds[::500]
    coarse = network.respond(network.encode(summary, patches, few), kind, few)[0]
    torch.testing.assert_close(coarse, response[few], atol=1e-4, rtol=1e-4)

    params = Workspace(built_workspace).params.scopes["scene"].params.model
    plugin = scene_network.SceneNetwork(params, 5, 4).eval()
    plain = plugin(summary.expand(7, -1), torch.arange(7))
    torch.testing.assert_close(plugin.respond(plugin.encode(summary))[0], plain)


def test_the_locator_is_a_convolution_with_a_replicated_border():
    torch.manual_seed(0)
    head = MlpConfig(
        width=4, dropout=0, training=TrainingConfig(epochs=1, batch_size=1, learning_rate=1)
    )
    summary, patches = torch.randn(2, 1, 3), torch.randn(2, 1, 25, 6)
    locator = Locator(head, {"summary": summary, "patches": patches})
    kinds = torch.tensor([[0, 7, 7], [33, 2, 12]])
    hidden = (locator.patch(patches[:, 0]) + locator.whole(summary)).relu().mT.unflatten(2, (5, 5))
    expected = locator.maps(torch.nn.functional.pad(hidden, (1, 1, 1, 1), "replicate"))
    torch.testing.assert_close(
        locator(summary[:, 0], patches[:, 0], kinds), expected[torch.arange(2)[:, None], kinds]
    )


def test_keypoint_costs_are_the_mean_excess_over_the_implied_poses(built_workspace):
    torch.manual_seed(0)
    poses, outputs = torch.randint(360, (2, 64, 12, 3)), torch.randint(360, (2, GRID.cell_count, 3))
    prior = {"poses": poses, "outputs": outputs}
    # The corners of the grid and of the coarse grid. The first two cases share their golds.
    corners, coarse = torch.tensor([0, 45, 2070, 2115]), torch.tensor([0, 7, 56, 63])
    rows, seeds = torch.tensor([1, 1, 1, 0]), torch.randint(GRID.cell_count, (4, 3))
    golds = torch.tensor([[0, 1], [0, 1], [2, 3], [2, 3]])
    gold_prior = StoredTask(built_workspace, "viewpoint").task.create_gold_prior()
    costs = gold_prior.compute_costs(prior, rows, seeds, corners[golds])
    for (case, seed, gold), cost in np.ndenumerate(costs):
        row, index = rows[case], golds[case, gold]
        used, best = outputs[row, seeds[case, seed]], outputs[row, corners[index]]
        losses = [rotations.compute_geodesic(o, poses[row, coarse[index]]) for o in (used, best)]
        excess = torch.sub(*losses).clamp(min=0).mean()
        expected = 0.9 * excess + 0.05 * rotations.compute_geodesic(used, best)
        assert cost == pytest.approx(expected.item(), abs=0.05)


def test_the_fitted_sharpness_undoes_an_overconfident_prior():
    torch.manual_seed(0)
    logits, rows = 2 * torch.randn(2000, 64), torch.arange(2000)
    gold = torch.distributions.Categorical(logits=logits).sample()
    answers = LabeledAnswers(
        {"gold": (2 * logits).log_softmax(1)}, gold, rows, gold, rows >= 0, logits
    )
    fitted = ClickNoiseModel(Grid(8)).fit([answers])
    assert fitted["sharpness"].exp().item() == pytest.approx(0.5, abs=0.04)


def test_the_scene_score_is_the_expected_error_over_the_true_class(built_workspace):
    """By enumeration: the true class decides gold, and the loss under both seeds."""
    stored = StoredTask(built_workspace, "scene")
    lesson = stored.load_lesson().take(range(20))
    evidence = lesson.evidence.anonymize_photos()
    method = Counterfactual(stored.task, stored.load_priors(0))
    probabilities = torch.rand(20, 12).softmax(1)
    gold_of = evidence.metadata["seed_of_class"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ensembles, "predict_ensemble", lambda *_: probabilities.log()[None])
        prior = method.gold_prior.predict({}, evidence)
    for row, seed in [(row, row % 7) for row in range(20)]:
        answers = evidence.response["prediction"][row, :, 0].tolist()
        weights = [
            chance * (0.9 if gold == seed else 0.1 / 6)
            for chance, gold in zip(probabilities[row].tolist(), gold_of, strict=True)
        ]
        errors = [
            100 * (answers[gold] == true != answers[seed]) for true, gold in enumerate(gold_of)
        ]
        actual = method.compute_expected_errors(prior, torch.tensor([row]), torch.tensor([seed]))
        assert actual.item() == pytest.approx(
            np.average(errors, weights=weights), rel=1e-3, abs=1e-6
        )


def test_without_seeds_the_prior_puts_gold_near_a_click():
    flat = {"maps": torch.full((1, 4, GRID.cell_count), -math.log(GRID.cell_count))}
    click = torch.tensor([10 * GRID.side + 30])
    noise_model = KeypointSpace().noise_model
    parameters = noise_model.get_initial_parameters() | {"repeat_rate": torch.tensor([0.5])}
    flat["gold"] = flat["maps"][:, 0]
    posterior = Posterior(KeypointSpace(), parameters, flat, torch.tensor([0]), click[None])
    probabilities = posterior.compute_masses(torch.tensor([[True]])).sum(1)
    assert probabilities.argmax() == click
    assert 0.5 < probabilities.view(GRID.side, -1)[5:16, 25:36].sum() < 0.8


@pytest.mark.parametrize("task", ["viewpoint", "scene"])
def test_a_study_with_no_seeds_still_ranks_better_than_chance(built_workspace, task):
    stored = StoredTask(built_workspace, task)
    lesson, scored = split_by_fold(stored.load_lesson(), 0)
    method = Counterfactual(stored.task, stored.load_priors(0))
    fit_method(method, replace(lesson, seeds=lesson.seeds[:0]))
    errors = scored.get_seed_errors()
    assert daer_core.amae(errors, score_without_labels(method, scored)) < errors.mean()


def test_precomputed_priors_are_what_the_networks_give(built_workspace):
    stored = StoredTask(built_workspace, "viewpoint")
    prior, evidence = (
        stored.task.create_gold_prior(),
        stored.load_lesson().evidence.anonymize_photos(),
    )
    weights = stored.load_priors(0)[1]
    assert 0 < len(weights["precomputed.questions"]) < len(evidence)
    bare = {name: value for name, value in weights.items() if not name.startswith("precomputed")}
    kept, fresh = (prior.predict(w, evidence) for w in (weights, bare))
    torch.testing.assert_close(kept["maps"], fresh["maps"], atol=1e-4, rtol=1e-4)
    assert (kept["poses"] == fresh["poses"]).float().mean() > 0.99


def test_calibration_recovers_a_known_distortion():
    torch.manual_seed(0)
    probabilities = torch.rand(50_000) ** 3 / 2
    errors, scores = 100.0 * (torch.rand(50_000) < probabilities), 7 * probabilities**0.8
    actual = apply_calibration(scores, fit_calibration(scores, errors))
    assert actual.sum().item() == pytest.approx(errors.sum().item(), rel=0.01)
    assert actual[probabilities < 0.1].mean().item() == pytest.approx(
        100 * probabilities[probabilities < 0.1].mean().item(), rel=0.1
    )


def test_a_rejector_on_arrays_learns_the_expected_error():
    random = np.random.default_rng(0)
    inputs = pd.DataFrame(random.random((4000, 2)), columns=["chance", "size"])
    errors = 50 * inputs["size"] * (random.random(4000) < inputs["chance"])
    score = daer_core.fit_rejector(inputs, errors, photos=np.arange(4000) // 4)
    assert score([[0.2, 0.5], [0.8, 0.5], [0.8, 0.9]]) == pytest.approx([5, 20, 36], abs=4)
    with pytest.raises(daer_core.DaerError, match="one score for each error"):
        daer_core.fit_rejector(inputs, errors[1:])


def create_tied_layers(input_count, output_count):
    tied = torch.nn.Linear(input_count, input_count)
    return torch.nn.Sequential(tied, tied, torch.nn.Linear(input_count, output_count))


def save_rejector(path, **options):
    inputs = np.random.default_rng(0).random((100, 2)) * [1, 500]
    score = daer_core.fit_rejector(inputs, 30.0 * (inputs[:, 0] > 0.8), **options)
    score.save(path)
    return inputs, score(inputs)


@pytest.mark.parametrize(
    ("variant", "network"), [("daer", None), ("correctness", None), ("daer", create_tied_layers)]
)
def test_a_loaded_rejector_gives_the_same_scores(tmp_path, variant, network):
    inputs, expected = save_rejector(tmp_path / "saved", variant=variant, network=network)
    random_state = torch.get_rng_state()
    score = daer_core.FittedRejector.load(str(tmp_path / "saved"), network=network)
    assert score(inputs).tolist() == expected.tolist()
    assert torch.equal(torch.get_rng_state(), random_state)
    with pytest.raises(daer_core.DaerError, match=r"have 1 columns.*fitted to 2"):
        score([[0.5]])


def test_a_saved_rejector_that_cannot_be_used_is_refused_with_the_cause(tmp_path):
    save_rejector(path := tmp_path / "saved", network=create_tied_layers)
    content = path.read_bytes()
    for altered, network, message in (
        (content, None, "a `network` of yours"),
        (content, torch.nn.Linear, "another `network`"),
        (content.replace(b'format":"1"', b'format":"2"'), None, "has format 2"),
        (content[:-9], create_tied_layers, "not a complete file"),
        (b"", None, "not a complete file"),
    ):
        path.write_bytes(altered)
        with pytest.raises(daer_core.DaerError, match=message):
            daer_core.FittedRejector.load(path, network=network)


def test_the_metrics_and_the_planner_need_no_torch():
    names = "amae, mae_curve, plan, Promise, Comparison"
    code = f"import sys; from daer_core import {names}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
