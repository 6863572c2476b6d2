"""Networks' shared machinery: devices, backbones, layers, training and checkpoints."""
