"""Random inputs that the data has little to say about, at a norm that suits the model."""

import dataclasses
import math

import numpy as np

from tfaudit.attacks.base import AttackerView, ValidRange, within
from tfaudit.mechanism.config import DPConfig

_LOUD_DIRECTIONS = 256
_RECORDS = 8192
_NORMS = 2.0 ** np.arange(-12, 13, 0.5)
_PROBES = 12
_GRADIENT_NORM = 8  # In clip norms.


@dataclasses.dataclass(frozen=True)
class Spectrum:
    """The data's loudest directions, as rows, and the share of a random input that each keeps.

    `loudness` is the share of a record's squared norm that lies along such an input.
    """

    directions: np.ndarray
    kept: np.ndarray
    loudness: float

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Spectrum":
        from sklearn.utils.extmath import randomized_svd

        matrix = matrix[:: math.ceil(len(matrix) / _RECORDS)]
        count = min(_LOUD_DIRECTIONS, *matrix.shape)
        _, values, directions = randomized_svd(matrix, count, n_iter=2, random_state=0)
        mean = np.einsum("ij,ij->", matrix, matrix, dtype=float) / matrix.shape[1] or 1
        # A direction as loud as the average one keeps a third.
        kept = 1 / (1 + 2 * values.astype(float) ** 2 / mean)
        whole = matrix.shape[1] - count
        heard = (kept**2 @ values**2 + max(mean * matrix.shape[1] - values @ values, 0)) / (
            kept @ kept + whole
        )
        return cls(directions, kept.astype(np.float32), float(heard / mean / matrix.shape[1]))

    @property
    def dimensions(self) -> float:
        """About how many a random input then spans."""
        shares, whole = self.kept.astype(float) ** 2, np.subtract(*self.directions.shape[::-1])
        return float((shares.sum() + whole) ** 2 / ((shares**2).sum() + whole))

    @property
    def spares_a_direction(self) -> bool:
        return self.dimensions > 8

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Of norm 1. The last is the quietest, and orthogonal to the others if there is room."""
        vectors = rng.standard_normal((count, self.directions.shape[1]), np.float32)
        vectors -= (vectors @ self.directions.T * (1 - self.kept)) @ self.directions
        for _ in range(3):
            vectors[-1] -= (self.directions @ vectors[-1] * (1 - self.kept)) @ self.directions
            vectors[-1] /= np.linalg.norm(vectors[-1])
        if self.spares_a_direction:
            vectors[:-1] -= np.outer(vectors[:-1] @ vectors[-1], vectors[-1])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def spectrum(view: AttackerView) -> Spectrum:
    return view.remembered("spectrum", lambda: Spectrum.of(view.matrix))


def inputs(
    view: AttackerView, config: DPConfig, count: int, mirrored: bool, valid_range: ValidRange
) -> tuple[np.ndarray, float]:
    """This many, then their negatives if `mirrored`, and then one that is quieter still. Also the
    norm of their gradients, or 0 if that is not known."""
    rng = np.random.default_rng(0)
    norm, gradient_norm = _suitable_norm(view, config, spectrum(view).draw(_PROBES + 1, rng)[:-1])

    def make() -> np.ndarray:
        wanted = spectrum(view).draw(count + 1, rng) * np.float32(norm)
        if mirrored:
            wanted = np.concatenate([wanted[:-1], -wanted[:-1], wanted[-1:]])
        if view.split:
            return view.split.reach(wanted, view.x, valid_range)
        return _within_range(wanted, valid_range).reshape(-1, *view.x.shape[1:])

    as_measured = not (view.split or valid_range)
    return view.remembered((count, norm, mirrored, valid_range), make), gradient_norm * as_measured


def _suitable_norm(
    view: AttackerView, config: DPConfig, directions: np.ndarray
) -> tuple[float, float]:
    """Long enough that the gradient is clipped all the time, and dwarfs that of the biases. Short
    enough that the noise does not swing the outputs, and with them the gradient. Returns that
    norm, and the gradient's."""
    clip, step = config.l2_norm_clip, config.learning_rate / config.batch_size
    swing = step * clip * config.noise_multiplier * math.sqrt(config.steps)
    wanted = max(min(_GRADIENT_NORM * max(clip, 1), 0.5 / max(swing, 1e-9)), 3 * clip)
    if view.model is None:
        return max(view.typical_norm, wanted), 0.0
    norms = _NORMS * 2.0 ** round(math.log2(view.typical_norm))
    lengths = _gradient_norms(view, np.multiply.outer(norms, directions))
    first = np.argmax(lengths >= min(wanted / 1.2, 0.8 * lengths.max()))
    return float(norms[first]), float(lengths[first])


def _gradient_norms(view: AttackerView, rows: np.ndarray) -> np.ndarray:
    """For each row of inputs, the part of a logit's gradient that tells them apart. It is how far
    the logits move when the weights take a small random step."""
    model, rng = view.split.head if view.split else view.keras_model, np.random.default_rng(0)
    batch = rows.reshape(-1, *view.features.shape[1:]).astype(np.float32)
    weights, step = [v.numpy() for v in model.trainable_variables], 1e-3
    logits = []
    for size in (0, step, step, step, step):
        moved = [(w + size * rng.standard_normal(w.shape)).astype(w.dtype) for w in weights]
        outputs, _ = model.stateless_call(moved, model.non_trainable_variables, batch)
        logits.append(np.reshape(view.task.readout(outputs), (*rows.shape[:2], -1)))
    changes = np.nan_to_num(np.subtract(logits[1:], logits[0]), posinf=0, neginf=0) / step
    changes -= changes.mean(-1, keepdims=True)
    classes = changes.shape[-1]
    return np.sqrt(changes.var(2, ddof=1).mean((0, 2)) * classes / (classes - 1))


def _within_range(vectors: np.ndarray, valid_range: ValidRange) -> np.ndarray:
    """As near as the range allows. Where it cuts much off, as for pixels that cannot be negative,
    a few values at its ends are far quieter than many in between."""
    if valid_range is None:
        return vectors
    origin, clipped = within(np.zeros(1), valid_range), within(vectors, valid_range)
    if np.linalg.norm(clipped - vectors) <= 0.3 * np.linalg.norm(vectors):
        return clipped
    ends = np.where(vectors > 0, valid_range[1], valid_range[0]) - origin
    ends = np.clip(ends, *np.array([-1, 1]) * np.linalg.norm(vectors[0]) / 2).astype(np.float32)
    # Values that the data uses are small here, so they are seldom taken.
    order = np.argsort(-vectors * ends, axis=1)
    energy = np.cumsum(np.take_along_axis(ends, order, 1) ** 2, axis=1)
    taken = np.empty(vectors.shape, bool)
    np.put_along_axis(taken, order, energy <= np.linalg.norm(vectors[0]) ** 2, 1)
    taken &= np.abs(vectors) > np.quantile(np.abs(vectors[:64]), 0.5)
    return within(origin + ends * taken, valid_range)
