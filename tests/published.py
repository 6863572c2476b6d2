"""The published models written out plainly from their layer tables, with random weights."""

import torch
from torch.nn import functional


def create_random_state(shapes):
    state = {}
    for name, shape in shapes.items():
        weight = torch.randn(shape)
        state[f"{name}.weight"] = weight * (2 / weight[0].numel()) ** 0.5
        state[f"{name}.bias"] = torch.randn(shape[0]) / 10
    return state


def create_click_here_state(width):
    shapes = {"conv4.0": (96, 3, 11, 11), "conv4.4": (256, 48, 5, 5), "conv4.8": (384, 256, 3, 3)}
    shapes |= {"conv4.10": (384, 192, 3, 3), "conv5.0": (256, 192, 3, 3), "infer.0": (width, 9216)}
    shapes |= {"infer.3": (width, width), "kp_map": (2116, 2116), "kp_class": (34, 34)}
    shapes |= {"kp_fuse": (169, 2150), "fusion.0": (width, width + 384)}
    state = create_random_state(shapes | dict.fromkeys(("azim", "elev", "tilt"), (4320, width)))
    # The click has to matter.
    state["kp_fuse.weight"] *= 10
    state["fusion.0.weight"][:, width:] *= 4
    return state


def apply_layer(state, name, values, **options):
    apply = functional.conv2d if state[f"{name}.weight"].ndim == 4 else functional.linear
    return apply(values, state[f"{name}.weight"], state[f"{name}.bias"], **options)


def run_click_here(state, crop, kind, object_id, u, v):
    def apply_pooling(values):
        return functional.max_pool2d(values.relu(), 3, 2, ceil_mode=True)

    def pool_and_normalize(values):
        return functional.local_response_norm(apply_pooling(values), 5, 1e-4, 0.75, 1)

    bgr = crop[None, [2, 1, 0]] - torch.tensor([104, 116.668, 122.678]).view(3, 1, 1)
    hidden = pool_and_normalize(apply_layer(state, "conv4.0", bgr, stride=4))
    hidden = pool_and_normalize(apply_layer(state, "conv4.4", hidden, padding=2, groups=2))
    hidden = apply_layer(state, "conv4.8", hidden, padding=1).relu()
    conv4 = apply_layer(state, "conv4.10", hidden, padding=1, groups=2).relu()
    hidden = apply_pooling(apply_layer(state, "conv5.0", conv4, padding=1, groups=2)).flatten()
    image = apply_layer(state, "infer.3", apply_layer(state, "infer.0", hidden).relu()).relu()

    distances = [max(abs(i - 46 * u), abs(j - 46 * v)) / 46 for i in range(46) for j in range(46)]
    embeddings = (
        apply_layer(state, "kp_map", torch.tensor(distances)),
        apply_layer(state, "kp_class", torch.eye(34)[kind]),
    )
    weights = apply_layer(state, "kp_fuse", torch.cat(embeddings)).softmax(0).view(13, 13)
    fused = apply_layer(
        state, "fusion.0", torch.cat([image, (conv4[0] * weights).sum((1, 2))])
    ).relu()
    heads = [apply_layer(state, head, fused) for head in ("azim", "elev", "tilt")]
    return torch.stack(heads)[:, 360 * object_id : 360 * (object_id + 1)]


def create_plugin_state(width, classes, hosts):
    shapes = {"conv1": (64, 3, 11, 11), "conv2": (192, 64, 5, 5), "conv3": (384, 192, 3, 3)}
    shapes |= {"conv4": (256, 384, 3, 3), "conv5": (256, 256, 3, 3), "linear1": (width, 9216)}
    shapes |= {"linear2": (width, width), "linear3": (classes, width)}
    for index, host in enumerate(hosts):
        sizes = {0: (256, 3), 2: (256, 256), 4: (256, 256), 6: (shapes[host][0], 256)}
        shapes |= {f"plugin{index}.{number}": shape for number, shape in sizes.items()}
    return create_random_state(shapes)


def run_plugin_network(state, hosts, pixels, flags):
    def apply_host_layer(name, values, **options):
        values = apply_layer(state, name, values, **options)
        if name not in hosts:
            return values
        shift = torch.tensor(flags).float()
        for number in (0, 2, 4, 6):
            shift = apply_layer(state, f"plugin{hosts.index(name)}.{number}", shift.relu())
        return values + (shift[:, None, None] if values.ndim == 3 else shift)

    hidden = functional.max_pool2d(
        apply_host_layer("conv1", pixels, stride=4, padding=2).relu(), 3, 2
    )
    hidden = functional.max_pool2d(apply_host_layer("conv2", hidden, padding=2).relu(), 3, 2)
    for name in ("conv3", "conv4", "conv5"):
        hidden = apply_host_layer(name, hidden, padding=1).relu()
    hidden = functional.max_pool2d(hidden, 3, 2).flatten()
    return apply_host_layer(
        "linear3", apply_host_layer("linear2", apply_host_layer("linear1", hidden).relu()).relu()
    )
