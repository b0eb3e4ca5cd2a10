"""Needs no TensorFlow, so its workers start quickly."""

import numpy as np


def logistic_regression(x, y, config):
    """DP-SGD in NumPy, as a trainer that takes arrays."""
    rng, classes = np.random.default_rng(config.seed), int(y.max()) + 1
    x = x.reshape(len(x), -1)
    weights = np.zeros((x.shape[1], classes))
    for _ in range(config.steps):
        rows = np.flatnonzero(rng.random(len(x)) < config.sampling_rate)
        odds = np.exp(x[rows] @ weights)
        errors = odds / odds.sum(1, keepdims=True) - np.eye(classes)[y[rows]]
        norms = np.linalg.norm(x[rows], axis=1) * np.linalg.norm(errors, axis=1)
        errors *= np.minimum(1, config.l2_norm_clip / (norms + 1e-12))[:, None]
        noise = rng.normal(0, config.noise_multiplier * config.l2_norm_clip, weights.shape)
        weights -= config.learning_rate * (x[rows].T @ errors + noise) / config.batch_size
    return lambda inputs: inputs.reshape(len(inputs), -1) @ weights
