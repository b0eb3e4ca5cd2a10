"""Starting weights crafted for an attack. DP-SGD's guarantee holds for any start."""

import math

import keras
import numpy as np
import tensorflow as tf

from tfaudit.attacks.base import AttackerView, Candidate
from tfaudit.errors import SettingError
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import Neighbours
from tfaudit.tasks.base import Task

_WRONG_BY = 8.0  # A margin that training on the poison does not close.
_SILENT_BIAS = -100.0


def keep_poison_clipped(
    view: AttackerView,
    candidate: Candidate,
    config: DPConfig,
    neighbours: Neighbours,
    task: Task,
) -> list[np.ndarray]:
    """Trainable weights from which the poison's gradient stays long and keeps its direction.

    Under `flip` both labels must stay wrong enough, so the poison starts on their boundary.
    Otherwise it starts far on the wrong side.
    """
    model = view.split.head if view.split else view.keras_model
    point = view.embed(candidate.poison.x[:1])
    labels = int(candidate.poison.y[0]), int(candidate.flipped[0])
    margin = 0.0 if neighbours.flips else -_WRONG_BY
    dense = [layer for layer in model.layers if layer.trainable_weights]
    plain = all(type(layer) is keras.layers.Dense and layer.use_bias for layer in dense)
    if plain and len(dense) == 2 and _has_room(dense[0], view.matrix, point.ravel()):
        weights = [variable.numpy() for variable in model.trainable_variables]
        return _reserve_two_units(weights, view.matrix, point.ravel(), labels, margin, config)
    return _set_margin(model, point, labels, margin, task)


def _has_room(hidden: keras.layers.Dense, matrix: np.ndarray, point: np.ndarray) -> bool:
    """Whether a ReLU can fire on the poison and on no clean record."""
    fits = hidden.kernel.shape[0] == len(point) and hidden.units >= 4
    apart = (matrix @ point).max() < 0.8 * point @ point
    return bool(fits and apart and hidden.activation is keras.activations.relu)


def _reserve_two_units(
    weights: list[np.ndarray],
    matrix: np.ndarray,
    point: np.ndarray,
    labels: tuple[int, int],
    margin: float,
    config: DPConfig,
) -> list[np.ndarray]:
    """Two hidden units fire on the poison alone, one for each label, and no other unit does.
    Clean records then never move the weights that the poison moves."""
    kernel, bias, out_kernel, _ = weights
    norm = float(np.linalg.norm(point))
    direction, longest = point / norm, float(np.sqrt(np.einsum("ij,ij->i", matrix, matrix).max()))
    step = config.learning_rate * config.l2_norm_clip / config.batch_size
    # How far noise and one poison record can move a weight during the run.
    noise = step * config.noise_multiplier * math.sqrt(config.steps)
    wander = 3 * noise + step * config.epochs
    # The gradient is gain·sigmoid(-gain·wander) at worst, which this gain makes longest.
    gain = max(1.28 / wander, 3 * config.l2_norm_clip)
    swing = gain / (math.sqrt(2) * math.hypot(norm, 1))
    on_poison = wander * math.hypot(norm, 1) + np.array([0, -margin / swing])
    on_clean = -4 * noise * math.hypot(longest, 1) - 0.1
    nearest = float((matrix @ direction).max())
    slopes = (on_poison - on_clean) / (norm - nearest)

    too_high = np.maximum(point @ kernel + bias + 2 * on_poison[0] + 1, 0)
    kernel = kernel - np.outer(direction, too_high / norm)
    kernel[:, :2], bias[:2] = np.outer(direction, slopes), on_clean - slopes * nearest
    if out_kernel.shape[1] == 1:
        out_kernel[:2, 0] = np.array([swing, -swing]) * (1 if labels[0] else -1)
    else:
        out_kernel[:2] = -_WRONG_BY / on_poison.sum()
        out_kernel[:2, labels] = np.array([[1, -1], [-1, 1]]) * swing / 2
    return [weight.astype(np.float32) for weight in (kernel, *weights[1:])]


def _set_margin(
    model: keras.Model,
    point: np.ndarray,
    labels: tuple[int, int],
    margin: float,
    task: Task,
) -> list[np.ndarray]:
    """The least change to the last kernel that gives the poison this margin."""
    weights = [variable.numpy() for variable in model.trainable_variables]
    last = max((at for at, weight in enumerate(weights) if weight.ndim > 1), default=0)
    with tf.GradientTape() as tape:
        logits = task.readout(model(point))[0]
        now = logits[labels[0]] - logits[labels[1]]
    slope = tape.gradient(
        now, model.trainable_variables[last].value, unconnected_gradients="zero"
    ).numpy()
    weights[last] += (margin - float(now)) * slope / max(float(np.sum(slope**2)), 1e-12)
    return weights


def silence_units(model: keras.Model, coordinates: int) -> list[np.ndarray]:
    """Trainable weights in which this many weights of one Dense layer get no clean gradient."""
    flat = (keras.activations.relu, keras.activations.tanh, keras.activations.sigmoid)
    hidden = [
        layer
        for layer in model.layers[:-1]
        if type(layer) is keras.layers.Dense
        and layer.trainable
        and layer.use_bias
        and layer.activation in flat
    ]
    if not hidden:
        raise SettingError("A crafted start for gradient canaries needs a hidden Dense layer.")
    layer = max(hidden, key=lambda layer: layer.count_params())
    units = min(math.ceil(coordinates / layer.kernel.shape[0]), layer.units - 1)
    bias = layer.bias.numpy()
    bias[:units] = _SILENT_BIAS
    return [bias if v is layer.bias else v.numpy() for v in model.trainable_variables]
