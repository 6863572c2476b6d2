"""The Plugin Network under all 7 seeds, against seven plain passes."""

import sys

import torch
from torch import Tensor

from benchmarks._timing import measure_seconds, print_speed_up
from daer_core.nn.devices import DeviceCache, choose_device
from daer_core.tasks.scene.coarse import SEED_COUNT
from daer_core.tasks.scene.published.network import LAYERS, PluginNetwork


def main(all_layers: bool = False, photos: int = 32, device: str = "auto") -> None:
    """With the plugin on the last layer, or on all eight. The weights do not affect the time."""
    torch.manual_seed(0)
    torch_device = choose_device(device)
    network = (
        PluginNetwork(4096, 397, LAYERS if all_layers else ["linear3"]).to(torch_device).eval()
    )
    pixels = torch.randn(photos, 3, 224, 224, device=torch_device)

    def run_plain_passes() -> Tensor:
        seeds = torch.arange(SEED_COUNT, device=torch_device)[:, None].expand(-1, photos)
        return torch.stack([network(pixels, seed) for seed in seeds], dim=1).cpu()

    def compute_response() -> Tensor:
        return network.respond(network.encode(pixels)).cpu()

    with torch.no_grad(), DeviceCache(torch_device).activate():
        if not run_plain_passes().argmax(2).equal(compute_response().argmax(2)):
            sys.exit("the predictions differ")
        print_speed_up(measure_seconds(run_plain_passes), measure_seconds(compute_response, 15))
