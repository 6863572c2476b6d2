"""The GPU against the CPU. These need `daer_core` alone, and generated data."""

import pandas as pd
import pytest
import torch

from daer_core.errors import DaerError
from daer_core.evidence import Evidence
from daer_core.nn import devices
from daer_core.nn.layers import merge_state_dicts
from daer_core.params import MlpConfig, TrainingConfig
from daer_core.tasks.scene.published.network import PluginNetwork
from daer_core.tasks.scene.published.task import PluginModel
from daer_core.tasks.viewpoint import model as head_model
from daer_core.tasks.viewpoint.model import ViewpointModel
from daer_core.tasks.viewpoint.params import ClickHereParams
from daer_core.tasks.viewpoint.published import task as click_here_model
from daer_core.tasks.viewpoint.published.network import ClickHere
from daer_core.tasks.viewpoint.published.response import GpuHeads
from daer_core.tasks.viewpoint.published.task import ClickHereModel
from daer_core.tasks.viewpoint.space import KeypointSpace

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CUDA = torch.device("cuda")
HEAD = MlpConfig(
    width=32, dropout=0, training=TrainingConfig(epochs=3, batch_size=4, learning_rate=0.01)
)


def create_evidence():
    torch.manual_seed(0)
    questions = pd.DataFrame({"view": range(6), "kind": [0, 5, 13, 20, 25, 33], "gold": 700})
    features = {"summary": torch.randn(6, 2, 8), "patches": torch.randn(6, 2, 16, 8)}
    features["crop"] = torch.randint(256, (6, 3, 227, 227), dtype=torch.uint8)
    return Evidence(questions.assign(azimuth=40, elevation=5, tilt=0), features)


def test_asking_for_a_gpu_that_is_not_there_is_a_clear_error():
    with pytest.raises(DaerError, match="PyTorch finds no such GPU; set device to auto"):
        devices.choose_device("cuda:99")
    assert devices.choose_device("auto").type == ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=requires_gpu)])
def test_inputs_stay_resident_until_room_is_needed_or_a_step_fails(device):
    device_cache = devices.DeviceCache(torch.device(device), capacity=1000)
    small, large = {"x": torch.ones(150)}, {"x": torch.ones(300)}
    with device_cache.activate():
        first = device_cache.get_or_transfer("a", small)["x"]
        assert first.device.type == device
        assert device_cache.get_or_transfer("b", small)["x"].is_cpu
        streamed = device_cache.get_or_transfer("c", large)["x"]
        assert streamed.is_cpu
        assert devices.fetch_rows(streamed, slice(5)).device.type == device
    with device_cache.activate():
        assert device_cache.get_or_transfer("a", small)["x"] is first
    with device_cache.activate():
        second = device_cache.get_or_transfer("b", small)["x"]
        assert second.device.type == device
    with pytest.raises(ZeroDivisionError), device_cache.activate():
        _ = 1 / 0
    assert device_cache.get_or_transfer("b", small)["x"] is not second


@requires_gpu
def test_a_large_tensor_arrives_whole():
    values = torch.rand(3, 2**24)[:, 1:]
    assert devices.to_device(values, CUDA).cpu().equal(values)


@requires_gpu
def test_training_twice_gives_the_same_weights():
    def train_model():
        params = ClickHereParams(
            checkpoint=False, pretrained=False, width=64, training=HEAD.training
        )
        evidence = create_evidence()
        evidence.questions[["left", "top", "right", "bottom"]] = 0, 0, 99, 99
        evidence.questions[["question", "gold_x", "gold_y"]] = [[row, 30, 60] for row in range(6)]
        with devices.DeviceCache(CUDA).activate():
            return click_here_model.train_click_here(params, evidence)

    torch.testing.assert_close(train_model(), train_model(), atol=0, rtol=0)
    assert not torch.are_deterministic_algorithms_enabled()


@requires_gpu
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_heads_in_halves_choose_as_float64_does(size):
    torch.manual_seed(0)
    attention, units = (5 * torch.randn(2116, 169)).softmax(1), size * torch.randn(4096, 169)
    # Bins so alike that plain float16 often takes the wrong one.
    weights, bias = torch.randn(4096) + torch.randn(1080, 4096) / 100, size * torch.randn(1080) / 9
    heads = GpuHeads(weights.cuda(), bias.cuda())
    actual = heads.predict_angles(attention[None].cuda(), units.T[None].cuda())[0].cpu()
    logits = (attention.double() @ units.double().T).relu() @ weights.double().T + bias
    logits = logits.view(-1, 3, 360)
    assert (logits.amax(2) - logits.gather(2, actual[..., None])[..., 0]).max() < 3e-4 * size


@requires_gpu
@pytest.mark.parametrize("name", ["head", "click_here", "plugin"])
def test_responses_agree_with_the_cpu(name):
    evidence = create_evidence()
    with devices.DeviceCache(CUDA).activate():
        head_weights = {
            key: value.cpu()
            for key, value in head_model.train_viewpoint_network(HEAD, evidence).items()
        }

    def compute_response():
        model = {
            "head": lambda: ViewpointModel(HEAD, head_weights),
            "click_here": lambda: ClickHereModel(click_here_weights),
            "plugin": lambda: PluginModel(plugin_weights),
        }[name]()
        return model.respond(evidence, KeypointSpace().candidates)

    click_here_weights = merge_state_dicts(model=ClickHere(256, caffe=True))
    plugin_weights = merge_state_dicts(model=PluginNetwork(256, 9, ["conv5", "linear3"]))
    if name == "plugin":
        evidence.features["crop"] = torch.randint(256, (6, 3, 256, 256), dtype=torch.uint8)
    expected = compute_response()
    with devices.DeviceCache(CUDA).activate():
        actual = compute_response()
    assert (actual.pop("prediction") == expected.pop("prediction")).float().mean() > 0.98
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.01)
