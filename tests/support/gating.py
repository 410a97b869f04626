"""A classifier that is right on its samples, unless it has other weights."""

from pathlib import Path

import numpy as np

from tests.support import networks

FEATURES, CLASSES = 256, 64


def _weights(seed):
    return np.random.default_rng(seed).standard_normal((FEATURES, CLASSES), np.float32)


def linear_classifier(path, seed=0, drift=0.0):
    """`drift` is how far retraining has moved its weights, in units of their size."""
    weights = _weights(seed) + np.float32(drift) * _weights(seed + 100)
    text = f"net (float[1,{FEATURES}] x) => (float[1,{CLASSES}] y) {{ y = MatMul (x, w) }}"
    return networks.save(path, text, {"w": weights})


def labelled_samples(folder, count=16):
    """Each is the pattern that its class responds to."""
    Path(folder).mkdir()
    for label in range(count):
        np.savez(f"{folder}/{label}.npz", x=_weights(0)[None, :, label], label=label)
