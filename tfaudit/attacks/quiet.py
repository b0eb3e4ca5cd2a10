"""Random inputs that the data has little to say about, at a norm that suits the model."""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from tfaudit.attacks.base import AttackerView, ValidRange, within
from tfaudit.attacks.scaling import leading_scaling
from tfaudit.mechanism.config import DPConfig

_LOUD_DIRECTIONS = 256
_RECORDS = 8192
_NORMS = 2.0 ** np.arange(-32, 13, 0.5)  # In typical records, of which one column may be huge.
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
        matrix = matrix / (np.abs(matrix).max() or 1)  # Powers of large values would overflow.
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


class Space:
    """Inputs as a model's first trainable layer sees them, after any scaling or frozen layers.

    Attributes:
        frozen: the layers through which an input has to be found by optimising, if any.
    """

    def __init__(self, view: AttackerView) -> None:
        self._view = view
        self._scaling = None if view.model is None else leading_scaling(view.model, view.x)
        self.frozen = None if self._scaling else view.split
        matrix = self._scaling(view.x.reshape(len(view.x), -1)) if self._scaling else view.matrix
        self.spectrum = Spectrum.of(matrix)
        self._typical_norm = (
            float(np.linalg.norm(matrix[:_RECORDS].astype(float), axis=1).mean()) or 1
        )

    @classmethod
    def of(cls, view: AttackerView) -> "Space":
        return view.remembered(cls, lambda: cls(view))

    def inputs(
        self, config: DPConfig, count: int, mirrored: bool, valid_range: ValidRange
    ) -> tuple[np.ndarray, float]:
        """This many, then their negatives if `mirrored`, and then one that is quieter still. Also
        the norm of their gradients, or 0 if that is not known."""
        view, rng = self._view, np.random.default_rng(0)
        norm, length = self._suitable_norm(config, self.spectrum.draw(_PROBES + 1, rng)[:-1])

        def make() -> np.ndarray:
            wanted = self.spectrum.draw(count + 1, rng) * np.float32(norm)
            if mirrored:
                wanted = np.concatenate([wanted[:-1], -wanted[:-1], wanted[-1:]])
            if self.frozen:
                return self.frozen.reach(wanted, view.x, valid_range)
            if valid_range:
                low, high = (self._scaling(end) if self._scaling else end for end in valid_range)
                wanted = _within_range(wanted, low, high)
            return within(self._unscaled(wanted), valid_range)

        made = view.remembered((count, norm, mirrored, valid_range), make)
        return made, 0.0 if self.frozen or valid_range else length

    def _unscaled(self, vectors: np.ndarray) -> np.ndarray:
        shape = (self._view.features if self.frozen else self._view.x).shape[1:]
        return (self._scaling.undo(vectors) if self._scaling else vectors).reshape(-1, *shape)

    def _suitable_norm(self, config: DPConfig, directions: np.ndarray) -> tuple[float, float]:
        """Long enough that the gradient is clipped all the time, and dwarfs that of the biases.
        Short enough that the noise does not swing the outputs, and with them the gradient. Returns
        that norm, and the gradient's."""
        clip, step = config.l2_norm_clip, config.learning_rate / config.batch_size
        swing = step * clip * config.noise_multiplier * math.sqrt(config.steps)
        wanted = max(min(_GRADIENT_NORM * max(clip, 1), 0.5 / max(swing, 1e-9)), 3 * clip)
        if self._view.model is None:
            return max(self._typical_norm, wanted), 0.0
        norms = _NORMS * 2.0 ** round(math.log2(self._typical_norm))
        lengths = self._gradient_norms(np.multiply.outer(norms, directions))
        first = np.argmax(lengths >= min(wanted / 1.2, 0.8 * lengths.max()))
        return float(norms[first]), float(lengths[first])

    def _gradient_norms(self, rows: np.ndarray) -> np.ndarray:
        """For each row of vectors, the part of a logit's gradient that tells them apart. It is how
        far the logits move when the weights take a small random step."""
        model, task = self.frozen.head if self.frozen else self._view.keras_model, self._view.task
        batch = self._unscaled(rows.reshape(-1, rows.shape[-1])).astype(np.float32)
        weights, rng = [v.numpy() for v in model.trainable_variables], np.random.default_rng(0)
        logits, step = [], 1e-3
        for size in (0, step, step, step, step):
            moved = [(w + size * rng.standard_normal(w.shape)).astype(w.dtype) for w in weights]
            outputs, _ = model.stateless_call(moved, model.non_trainable_variables, batch)
            logits.append(np.reshape(task.readout(outputs), (*rows.shape[:2], -1)))
        changes = np.nan_to_num(np.subtract(logits[1:], logits[0], dtype=float), posinf=0, neginf=0)
        changes -= changes.mean(-1, keepdims=True)
        classes = changes.shape[-1]
        return np.sqrt(changes.var(2, ddof=1).mean((0, 2)) * classes / (classes - 1)) / step


def _within_range(vectors: np.ndarray, low: ArrayLike, high: ArrayLike) -> np.ndarray:
    """As near as the range allows. Where it cuts much off, as for pixels that cannot be negative,
    a few values at its ends are far quieter than many in between."""
    origin, clipped = np.clip(np.float32(0), low, high), np.clip(vectors, low, high)
    if np.linalg.norm(clipped - vectors) <= 0.3 * np.linalg.norm(vectors):
        return clipped
    norm = np.linalg.norm(vectors[0])
    ends = np.clip(np.where(vectors > 0, high, low) - origin, -norm / 2, norm / 2)
    # Values that the data uses are small here, so they are seldom taken.
    order = np.argsort(-vectors * ends, axis=1)
    energy = np.cumsum(np.take_along_axis(ends, order, 1) ** 2, axis=1)
    taken = np.empty(vectors.shape, bool)
    np.put_along_axis(taken, order, energy <= norm**2, 1)
    taken &= np.abs(vectors) > np.quantile(np.abs(vectors[:64]), 0.5)
    return origin + ends * taken
