"""Full-size Click-Here under all 2,116 seeds of a question, against a plain pass for each."""

import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import _vehicles
from benchmarks._timing import measure_seconds, print_speed_up
from daer_core.evidence import Evidence, column
from daer_core.nn.devices import DeviceCache, choose_device, fetch_rows, get_current_device
from daer_core.nn.layers import merge_state_dicts
from daer_core.nn.training import train_network
from daer_core.params import TrainingConfig
from daer_core.seeds.grid import Grid
from daer_core.tasks.viewpoint.dataset import ANGLES
from daer_core.tasks.viewpoint.keypoints import GRID
from daer_core.tasks.viewpoint.published import rejector as crops
from daer_core.tasks.viewpoint.published.network import (
    PATCHES,
    ClickBatch,
    ClickHere,
    Encoding,
    load_click_here,
)
from daer_core.tasks.viewpoint.published.response import Responder
from daer_core.tasks.viewpoint.published.task import compute_port_loss

_QUESTION_COUNTS = {"cpu": 8, "cuda": 64}


def main(train_epochs: int = 0, weights: Path | None = None, device: str = "auto") -> None:
    """Random weights, unless they are trained first, or come from a workspace's task model."""
    from safetensors.torch import load_file

    torch.manual_seed(0)
    torch_device = choose_device(device)
    with tempfile.TemporaryDirectory() as directory:
        photos = 300 if train_epochs else _QUESTION_COUNTS[torch_device.type]
        questions, views, root = _vehicles.write_vehicles(Path(directory), photos)
        cropped = crops.decode_click_here_crops(views, root)
    device_cache = DeviceCache(torch_device)
    with device_cache.activate():
        evidence = Evidence(questions, device_cache.get_or_transfer("crops", cropped))
        state = (
            load_file(weights)
            if weights
            else merge_state_dicts(model=build_network(evidence, train_epochs))
        )
        compare_with_baseline(load_click_here(state), evidence)


def build_network(evidence: Evidence, epochs: int) -> ClickHere:
    """Weights under which the click matters. Under torch's own start it hardly does, and a
    response is then several times quicker than it would be in use.
    """
    network = ClickHere(4096, caffe=True).to(get_current_device()).eval().requires_grad_(False)
    for layer in (*network.trunk, *network.top, *network.summary):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    network.get_parameter("trunk.0.weight").div_(60)
    # The attention falls off within a patch or two of the click.
    nn.init.eye_(network.of_map.weight)
    across, down = (torch.from_numpy(Grid(13).centres) * GRID.side).long().unbind(1)
    network.attention.weight[:, : GRID.cell_count] = 0
    network.attention.weight[torch.arange(PATCHES), across * GRID.side + down] = -25
    # What lies near the click weighs as much as the whole crop.
    network.fusion.weight[:, network.width :] *= (network.width / network.channels) ** 0.5
    if epochs:
        train_heads(network, evidence, epochs)
    return network


def train_heads(network: ClickHere, evidence: Evidence, epochs: int) -> None:
    """The layers after the attention learn; they decide how much work a response takes."""
    gold, poses = ClickBatch.from_gold(evidence), column(evidence.questions, ANGLES)
    encodings = [network.encode(batch) for batch in fetch_rows(gold.stored, slice(None)).split(32)]
    patches = torch.cat([batch.patches for batch in encodings])
    fused = torch.cat([batch.fused for batch in encodings])
    network.fusion.requires_grad_()
    network.heads.requires_grad_()

    def compute_loss(rows: Tensor) -> Tensor:
        # Half the clicks are across the box, and then mean that the vehicle faces the other way.
        turned = torch.randint_like(rows, 2)[:, None] * rows.new_tensor([1, 0, 0])
        clicks = (turned[:, :2] - gold.positions[rows]).abs()
        encoding = Encoding(patches[gold.views[rows]], fused[gold.views[rows]])
        logits = network.respond(encoding, gold.kinds[rows], clicks)
        return compute_port_loss(logits, (poses[rows] + 180 * turned) % 360)

    config = TrainingConfig(epochs=epochs, batch_size=128, learning_rate=3e-4, mixed_precision=True)
    result = train_network(network, compute_loss, len(gold), config, "Click-Here")
    print(f"training loss {result.loss:.1f}")


@torch.no_grad()
def compare_with_baseline(network: ClickHere, evidence: Evidence) -> None:
    """daer's time is the mean over questions that each have a photo of their own."""
    count = _QUESTION_COUNTS[get_current_device().type]
    sample = evidence.take(~evidence.questions["view"].duplicated()).take(range(count))
    responder = Responder(network)
    plain: list[Tensor] = []
    pixels, kinds, _ = ClickBatch.from_gold(sample)[torch.arange(1, device=get_current_device())]
    centres = torch.from_numpy(GRID.centres).to(pixels.device)

    def run_plain_passes(seeds: Tensor) -> Tensor:
        logits: Tensor = network(
            pixels.repeat(len(seeds), 1, 1, 1), kinds.repeat(len(seeds)), seeds
        )
        return logits.cpu()

    # A GPU's library plans each size of batch when it first meets it.
    for batch in centres.split(128)[-2:]:
        run_plain_passes(batch)
    baseline = measure_seconds(
        lambda: plain.extend(map(run_plain_passes, centres.split(128))), 1, warm_up=False
    )
    daer_seconds = measure_seconds(lambda: responder.predict_all_seeds(sample)) / count
    logits, predictions = torch.cat(plain), responder.predict_all_seeds(sample)[0].long()
    gaps = logits.amax(2) - logits.gather(2, predictions[..., None])[..., 0]
    mismatch_count = int((predictions != logits.argmax(2)).sum())
    print(f"{len(predictions.unique(dim=0))} distinct poses over the seeds")
    print(
        f"{mismatch_count} of {predictions.numel():,} angles differ, by {gaps.max():.1e} in logits"
    )
    if gaps.max() > 1e-4:
        sys.exit("the predictions differ by more than a tie in float32")
    print_speed_up(baseline, daer_seconds)
