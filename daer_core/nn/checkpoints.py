"""Published weights: read as tensors alone, and checked key by key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from daer_core.errors import DaerError
from daer_core.nn.devices import Tensors
from daer_core.nn.layers import strip_prefix


def read_checkpoint(path: Path) -> Tensors:
    """A state dict, plain or nested as the Plugin Network's trainer nests it."""
    try:
        content: Any = (
            load_file(path)
            if path.suffix == ".safetensors"
            else torch.load(path, map_location="cpu", weights_only=True)
        )
    except Exception:  # torch passes on whatever its zip reader and its unpickler raise
        raise DaerError(
            f"{path}: not a whole PyTorch or safetensors file of weights alone; daer does not "
            "unpickle anything else, such as ch_cnn.npy"
        ) from None
    for nesting in ("state_dicts", "model", "state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(nesting), Mapping):
            content = content[nesting]
    if not isinstance(content, Mapping):
        raise DaerError(f"{path}: the file holds no state dict")
    return {
        str(key).removeprefix("module."): value
        for key, value in content.items()
        if isinstance(value, Tensor)
    }


def convert_checkpoint(
    published: Tensors, names: Mapping[str, str], model: nn.Module, path: Path
) -> Tensors:
    """The model's state from a checkpoint. `names` gives each layer's published name."""
    state, unused = {}, set(published)
    for key, expected in model.state_dict().items():
        layer, _, kind = key.rpartition(".")
        source_name = f"{names[layer]}.{kind}"
        if source_name not in published:
            raise DaerError(f"{path}: the key {source_name} is missing")
        tensor_in_file = published[source_name]
        if tensor_in_file.shape != expected.shape:
            shape, expected_shape = (
                "x".join(map(str, tensor.shape)) for tensor in (tensor_in_file, expected)
            )
            raise DaerError(
                f"{path}: the key {source_name} has the shape {shape}, not {expected_shape}"
            )
        if not tensor_in_file.sum().isfinite():
            raise DaerError(f"{path}: the key {source_name} holds a value that is not finite")
        state[key] = tensor_in_file.float()
        unused.discard(source_name)
    if unused:
        raise DaerError(f"{path}: the key {min(unused)} belongs to no layer of this model")
    return state


def load_alexnet_weights(model: nn.Module, names: Mapping[str, str]) -> None:
    """`names` gives torchvision's name for each layer that is taken over."""
    from torchvision.models import AlexNet_Weights

    try:
        weights = AlexNet_Weights.IMAGENET1K_V1.get_state_dict(check_hash=True)
    except (OSError, RuntimeError) as error:
        raise DaerError(
            f"torchvision's AlexNet could not be fetched ({error}); check the connection, copy "
            "its cache (TORCH_HOME) from a machine that has it, or give a checkpoint"
        ) from None
    for layer_name, source_name in names.items():
        layer, state = model.get_submodule(layer_name), strip_prefix(weights, source_name)
        if layer.get_parameter("weight").shape != state["weight"].shape:
            raise DaerError("a pretrained AlexNet needs `width: 4096`")
        layer.load_state_dict(state)


def normalize_imagenet(pixels: Tensor) -> Tensor:
    """RGB from 0 to 255, as torchvision's models take it."""
    mean, std = torch.tensor(
        [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=pixels.device
    ).view(2, 3, 1, 1)
    return pixels.div(255).sub(mean).div(std)
