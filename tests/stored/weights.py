"""The stored runs' base model. Its weights are not stored: they are drawn again, the same on any machine."""

import json

import numpy as np
from safetensors.numpy import save_file


def draw_weights(folder):
    rng = np.random.RandomState(0)
    weights = {}
    for name, shape in sorted(json.loads((folder / "shapes.json").read_text()).items()):
        is_scale = len(shape) == 1 and name.endswith("weight")
        weights[name] = (is_scale + rng.uniform(-0.3, 0.3, shape)).astype(np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
