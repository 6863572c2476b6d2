import json
import os

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision

from assets.params import PRESETS, read_params
from daer_core.errors import DaerError
from daer_core.evidence import Evidence
from daer_core.tasks.scene import coarse
from daer_core.tasks.scene.published import network as plugin
from daer_core.tasks.scene.published import resnet as scene_rejector
from daer_core.tasks.scene.published import task as plugin_model
from daer_core.tasks.viewpoint.keypoints import GRID
from daer_core.tasks.viewpoint.published import network
from daer_core.tasks.viewpoint.published import rejector as crops
from daer_core.tasks.viewpoint.published import task as click_here_model
from daer_core.tasks.viewpoint.published.task import ClickHereTask
from tests import published

WIDTH = 48
KINDS, OBJECT_IDS = [3, 20, 30], [4, 5, 8]


def get_model_params(task, **changes):
    params = read_params(PRESETS / "paper.yaml").scopes[task].params.model
    return params.model_copy(update={"width": WIDTH} | changes)


@pytest.fixture(scope="module")
def state():
    torch.manual_seed(0)
    return published.create_click_here_state(WIDTH)


@pytest.fixture
def keypoints(state):
    """Three keypoints whose labels are what the plain network says under gold."""
    pixels = torch.randint(256, (3, 3, 8, 8), generator=torch.manual_seed(1)).float()
    pixels = torch.nn.functional.interpolate(pixels, 227).byte()
    rows = pd.DataFrame({"question": list("abc"), "view": range(3), "kind": KINDS})
    rows = rows.assign(left=10, top=0, right=110, bottom=50, gold_x=33.0, gold_y=41.0)
    logits = [
        published.run_click_here(state, *case, 0.23, 0.82)
        for case in zip(pixels, KINDS, OBJECT_IDS, strict=True)
    ]
    rows[["azimuth", "elevation", "tilt"]] = torch.stack(logits).argmax(2).numpy()
    return Evidence(rows, {"crop": pixels})


def save_and_load_checkpoint(state, keypoints, directory):
    torch.save(state, directory / "weights.weights")
    return click_here_model.load_click_here_checkpoint(
        get_model_params("viewpoint"), directory / "weights.weights", keypoints
    )


def test_click_here_has_its_published_size():
    with torch.device("meta"):
        weights = network.ClickHere(4096, caffe=True).parameters()
    assert round(sum(weight.numel() for weight in weights) / 1e6) == 133


@pytest.mark.parametrize("swapped", [False, True])
def test_a_checkpoint_answers_as_the_plain_network_whatever_its_head_order(
    state, keypoints, tmp_path, swapped
):
    names = {"elev": "tilt", "tilt": "elev"} if swapped else {}
    saved = {names.get(key[:4], key[:4]) + key[4:]: value for key, value in state.items()}
    model = network.load_click_here(save_and_load_checkpoint(saved, keypoints, tmp_path))
    pixels = keypoints.features["crop"]
    actual = model(pixels, torch.tensor(KINDS), torch.tensor([[1.0, 0.3]] * 3))
    for logits, *case in zip(actual, pixels, KINDS, OBJECT_IDS, strict=True):
        torch.testing.assert_close(
            logits, published.run_click_here(state, *case, 1.0, 0.3), atol=2e-3, rtol=1e-4
        )


def test_the_response_and_the_exact_errors_follow_the_plain_pass(state, keypoints, tmp_path):
    task, weights = ClickHereTask(), save_and_load_checkpoint(state, keypoints, tmp_path)
    model, response = (
        network.load_click_here(weights),
        task.load_model(weights).respond(keypoints, task.seed_space.candidates)["prediction"],
    )
    for row, kind in enumerate(KINDS):
        encoding = model.encode(keypoints.features["crop"][row, None])
        logits = model.respond(
            encoding, torch.full((GRID.cell_count,), kind), torch.tensor(GRID.centres)
        )
        chosen = logits.gather(2, response[row, ..., None].long())[..., 0]
        torch.testing.assert_close(chosen, logits.amax(2), atol=1e-3, rtol=0)
        assert len(response[row].unique(dim=0)) > 3

    seeds = pd.DataFrame({"question": ["c", "a"], "x": [33.0, 108], "y": [41.0, 1]})
    errors = task.compute_exact_errors(weights, keypoints, seeds)["additional_error"]
    prediction = published.run_click_here(
        state, keypoints.features["crop"][0], 3, 4, 0.98, 0.02
    ).argmax(1)
    assert errors.tolist() == pytest.approx(
        [0, task.evaluate_predictions(prediction[None, None], keypoints.questions[:1]).item()]
    )


class UnsafePickle:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_wrong_checkpoint_is_refused_by_its_key(state, keypoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for saved, message in (
        ({k: v for k, v in state.items() if k != "kp_map.bias"}, "the key kp_map.bias is missing"),
        (state | {"azim.bias": torch.zeros(360)}, "azim.bias has the shape 360, not 4320"),
        (state | {"extra.1.bias": torch.zeros(1)}, "extra.1.bias belongs to no layer"),
        (state | {"trap": UnsafePickle()}, "weights alone"),
    ):
        with pytest.raises(DaerError, match=message):
            save_and_load_checkpoint(saved, keypoints, tmp_path)
    assert not (tmp_path / "unpickled").exists()


def test_augmentation_keeps_gold_on_its_pixel():
    torch.manual_seed(0)
    gold, padded_crop, crop = (
        torch.tensor([0.3, 0.6]),
        torch.zeros(3, 318, 318),
        torch.zeros(3, 227, 227),
    )
    for image, (x, y) in ((crop, (gold * 227).int()), (padded_crop, ((gold + 0.2) * 227).int())):
        image[:, y - 1 : y + 2, x - 1 : x + 2] = 255
    pixels, augmented_gold = crops.augment_crops(
        *(t.expand(16, *t.shape) for t in (crop, padded_crop, gold))
    )
    weights, pixel_centres = (
        pixels[:, 0] / pixels[:, 0].sum((1, 2), keepdim=True),
        torch.arange(0.5, 227) / 227,
    )
    actual = torch.stack([weights.sum(1) @ pixel_centres, weights.sum(2) @ pixel_centres], dim=1)
    torch.testing.assert_close(actual, augmented_gold, atol=0.006, rtol=0)
    assert 3 < (augmented_gold != gold).any(1).sum() < 13


@pytest.mark.parametrize("hosts", [["linear3"], list(plugin.LAYERS), ["linear2", "conv4"]])
def test_the_plugin_network_answers_as_the_plain_one(tmp_path, hosts):
    torch.manual_seed(0)
    saved, pixels = published.create_plugin_state(WIDTH, 5, hosts), torch.randn(2, 3, 224, 224)
    torch.save({"state_dicts": {"model": saved}, "epoch": 3}, tmp_path / "model.pth.tar")
    if len(hosts) == 2:
        (tmp_path / "conf.json").write_text(json.dumps({"plugins": dict.fromkeys(hosts, (3, 256))}))
    evidence = Evidence(pd.DataFrame(), {}, {"classes": list("abcde")})
    model = plugin.load_plugin_network(
        plugin.load_plugin_checkpoint(
            get_model_params("scene"), tmp_path / "model.pth.tar", evidence
        )
    )
    expected = [
        published.run_plugin_network(saved, hosts, pixels[1], flags) for flags in coarse.PATTERNS
    ]
    torch.testing.assert_close(
        model.respond(model.encode(pixels))[1], torch.stack(expected), atol=1e-3, rtol=1e-3
    )


def test_without_a_checkpoint_the_trunk_is_torchvisions(monkeypatch):
    reference_model, pixels = torchvision.models.alexnet().eval(), torch.randn(1, 3, 224, 224)
    weights = torchvision.models.AlexNet_Weights.IMAGENET1K_V1
    monkeypatch.setattr(
        type(weights), "get_state_dict", lambda *_, **__: reference_model.state_dict()
    )
    expected = reference_model.classifier[:6](reference_model.features(pixels).flatten(1))

    model = network.ClickHere(4096, caffe=False).eval()
    click_here_model.load_alexnet_weights(model, click_here_model._FROM_ALEXNET)
    torch.testing.assert_close(model.summary(model.top(model.trunk(pixels)).flatten(1)), expected)
    model = plugin.PluginNetwork(4096, 3, ["linear3"]).eval()
    plugin_model.load_alexnet_weights(model, plugin_model._FROM_ALEXNET)
    torch.testing.assert_close(model(pixels, None), model.layers["linear3"](expected))


def test_the_scene_rejector_s_loss_and_score_by_hand():
    outputs, log = torch.zeros(2, 14), np.log
    outputs[:, 1] = log(3)
    seeds, gold, is_harmful = torch.tensor([1, 1]), torch.tensor([1, 2]), torch.tensor([0.0, 1])
    actual = scene_rejector.compute_rejector_loss("daer", outputs, seeds, gold, is_harmful)
    assert actual.item() == pytest.approx(log(7) + log(4 / 3) / 2)
    assert scene_rejector.compute_rejector_scores("daer", outputs)[0, 1].item() == pytest.approx(
        75 * 6 / 7
    )
