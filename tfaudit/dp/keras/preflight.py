"""What `fit` checks before it spends any budget. Each problem comes with its remedy."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfaudit.dp.devices import Survey
from tfaudit.dp.gradients.per_example import Loss
from tfaudit.dp.gradients.scope import ExampleScope
from tfaudit.dp.keras.examples import Examples
from tfaudit.dp.layers import unique_layers
from tfaudit.dp.step import PrivateStep
from tfaudit.internals import cause_of, replaced

_SAMPLE_SIZE = 12
_COMPARED = 2
_MOST_GAPS_TRIED = 16
_MOST_COLUMNS_TRIED = 64
_RECORDS_TRIED = 9
_CACHED_VALUES = 2**17
_NO_CLIPPING = 1e30
_TAKE_CHANCES = (
    keras.losses.binary_crossentropy,
    keras.losses.binary_focal_crossentropy,
    keras.losses.categorical_crossentropy,
    keras.losses.categorical_focal_crossentropy,
)
_KEYS = np.array([[11, 5], [7, 3]], np.int32)


def synthetic(examples: Examples) -> Examples:
    """Made-up examples of the same shapes. Values lie from 0 to 1, and many are just 0 or 1,
    so they pass for pixels, tokens, classes and flags."""
    rng = np.random.default_rng(0)

    def like(part: np.ndarray) -> np.ndarray:
        shape = (_SAMPLE_SIZE, *part.shape[1:])
        bits = rng.integers(2, size=shape)
        if part.dtype == object:
            return bits.astype(str).astype(object)
        fractions = np.where(rng.random(shape) < 0.5, rng.random(shape), bits)
        return (fractions if part.dtype.kind in "fc" else bits).astype(part.dtype)

    ones = examples.map(lambda part: np.ones((_SAMPLE_SIZE, *part.shape[1:]), np.float32))
    lengths = examples.map(lambda part: np.full(_SAMPLE_SIZE, 2**30, np.int32)).lengths
    made = examples.map(like)
    return made._replace(sample_weight=ones.sample_weight, share=ones.share, lengths=lengths)


@dataclasses.dataclass(frozen=True)
class Checks:
    """Runs the model as plain Keras does: eagerly, on its variables, under one tape.

    Attributes:
        loss_of: from labels and outputs to the compiled loss.
        sample: synthetic examples.
    """

    model: keras.Model
    loss: Loss
    loss_of: Callable[[Any, Any], tf.Tensor]
    survey: Survey
    examples: Examples
    sample: Examples

    def record_problems(self, losses: list[Any]) -> Iterator[str]:
        """Compiled code raises no errors: a bad record would just add nothing, step after step.
        So the records with gaps, and those with the lowest and highest values, are tried here."""
        arrays = list(_named_arrays(self.examples))
        rows = sorted({0}.union(*(_extreme_rows(part) for _, part in arrays)))
        with _watching_labels(losses) as label_problems:
            failing = self._failing(rows)
        yield from label_problems[:1]
        for name, part in arrays:
            if not np.isfinite(part[rows]).all():  # NaN counts as lowest and as highest.
                yield from self._gap_problems(name, ~np.isfinite(part.reshape(len(part), -1)))
        for row in failing[:1]:
            error, remedy = self._error_in([row]) or "", ""
            if "valid range" in error or "is not in [" in error:
                remedy = (
                    " Labels and tokens must count from 0, and stay below the number of outputs "
                    "or of embeddings."
                )
            elif self.examples.lengths is not None:
                remedy = " It has its own length here: give padded_batch fixed padded_shapes."
            yield f"Record {row} cannot be trained on: {error}{remedy}"

    def overflow_problems(self) -> Iterator[str]:
        """A record whose gradient is not finite adds nothing. That must be the exception."""
        rows = np.unique(np.linspace(0, self.examples.count - 1, _RECORDS_TRIED).astype(int))
        finite = (_finite(self._gradient(self.examples.take([row]))) for row in rows)
        if len(rows) > 1 and not next(finite) and 2 * sum(finite) < len(rows):
            yield (
                "Most records, such as record 0, have a gradient that is NaN or infinite, and "
                "would teach the model nothing. Look for a logarithm, root or division that leaves "
                "its range when the model sees one example."
            )

    def _gap_problems(self, name: str, gaps: np.ndarray) -> Iterator[str]:
        """A model may fill in gaps itself, and a loss may mask them."""
        firsts = np.unique(gaps.argmax(0)[gaps.any(0)])
        for row in firsts[:: len(firsts) // _MOST_GAPS_TRIED + 1]:
            if self._error_in([row]) or not _finite(self._gradient(self.examples.take([row]))):
                yield (
                    f"{name} has missing or infinite values in {gaps.any(1).sum():,} of "
                    f"{len(gaps):,} records, such as record {row}, and those would teach the model "
                    "nothing. Fill them in with a constant, or leave those records out."
                )
                return

    def _failing(self, rows: list[int]) -> list[int]:
        together = self.examples.lengths is None and not self._error_in(rows)
        return [] if together else [row for row in rows if self._error_in([row])]

    def _error_in(self, rows: list[int]) -> str | None:
        scope = ExampleScope(self.model, _KEYS[0])
        try:
            with tf.device("CPU"):  # A GPU checks no index.
                scope.run(self.loss, self.examples.take(rows).as_tensors())
        except Exception as error:  # The user's layers and loss may raise anything.
            line = cause_of(error).split("}} ")[-1].strip().split("\n")[0]
            return line.split("  Label values")[0].split(" [Op:")[0].rstrip(".") + "."
        return None

    def loss_problems(self) -> Iterator[str]:
        """Each example is alone in its batch, so a loss that compares them has nothing to go on."""
        if self.sample.y is None or self.sample.lengths is not None:
            return
        third = _SAMPLE_SIZE // 3
        own = list(range(third))
        try:
            with _without_zeros(self.model):
                outputs = self._outputs()
            pulls = [
                self._pull(outputs, [*own, *range(start, start + third)])[:third]
                for start in (third, 2 * third)
            ]
            alone = np.concatenate([self._pull(outputs, [row]) for row in own])
        except Exception:  # It takes no such batch, or no such values. The next check says more.
            return
        # A common factor, such as a count of unmasked positions, compares nothing. And some
        # losses of a whole batch, such as Dice, are much the same for each example alone.
        compares = _cosine(*pulls) < 0.9999 and not _cosine(pulls[0], alone) > 0.95
        if _finite(pulls) and pulls[0].any() and (compares or not np.nan_to_num(alone).any()):
            yield (
                "The loss compares the examples of a batch, as Cox, ranking and contrastive losses "
                "do, but private training shows it one at a time. Use a loss of one example, such "
                "as a discrete-time hazard, or put what is compared into one record."
            )

    def _outputs(self) -> Any:
        with ExampleScope(self.model, _KEYS[0]):
            return self.model(self.sample.as_tensors()["x"])

    def _pull(self, outputs: Any, rows: list[int]) -> np.ndarray:
        """The gradient of these rows' loss at their outputs."""
        outputs = tf.nest.map_structure(lambda part: tf.gather(part, rows), outputs)
        sources = [part for part in tf.nest.flatten(outputs) if part.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            total = ExampleScope(self.model, _KEYS[0]).run(
                lambda y: self.loss_of(y, outputs), self.sample.take(rows).as_tensors()["y"]
            )
        parts = tape.gradient(total, sources, unconnected_gradients="zero")
        return np.hstack([np.reshape(part, (len(rows), -1)).astype(float) for part in parts])

    def gradient_problems(self, step: PrivateStep) -> Iterator[str]:
        """Holds the step's own graph, with no clipping, against plain Keras."""
        with _without_zeros(self.model):
            sample, singles = self._comparable(min(_COMPARED, step.chunk_size))
            if sample is None:
                return
            found = self._private_gradient(step, sample)
            by_weight = list(zip(*singles, strict=True))
            expected = [np.sum(parts, 0) for parts in by_weight]
            sizes = [np.linalg.norm(parts) for parts in by_weight]  # Their sum may cancel.
            whole = np.linalg.norm(sizes)
            starved = [at for at, size in enumerate(sizes) if size <= 1e-6 * whole]
            if starved and sample.lengths is None and not (self.survey.is_random and whole):
                yield from self._mixing_problems(sample, starved)
        half = any(
            layer.compute_dtype.endswith("16")
            for layer in unique_layers(self.model)
            if layer.compute_dtype
        )
        own, shared = (0.3, 3e-2) if half else (0.02, 1e-4)
        for variable, ours, plain, size in zip(
            self.model.trainable_variables, found, expected, sizes, strict=True
        ):
            if self.survey.repeatable:
                wrong = not np.linalg.norm(ours - plain) <= own * size + shared * whole
            else:  # Other random draws may silence a weight, but not all of them.
                wrong = bool(whole) and not any(part.any() for part in found)
            if wrong:
                yield (
                    f"{variable.path} would not get the gradient that plain Keras gives it: on "
                    f"made-up input its norm is {np.linalg.norm(ours):.3g} for "
                    f"{np.linalg.norm(plain):.3g}. If its layer has a clipping_rule of yours, that "
                    "is wrong. Else compute with plain operations in `call`, or freeze it."
                )

    def _mixing_problems(self, sample: Examples, starved: list[int]) -> Iterator[str]:
        """Weights that get a gradient from a batch, but none from its examples alone."""
        sizes = [0.0] * len(self.model.trainable_variables)
        with contextlib.suppress(Exception):  # It may take no batch of this size.
            sizes = [float(np.linalg.norm(part)) for part in self._gradient(sample)]
        for at in starved:
            if sizes[at] > 1e-2 * np.linalg.norm(sizes):
                yield (
                    f"{self.model.trainable_variables[at].path} learns only from how the examples "
                    "of a batch compare, but private training shows the model one at a time. Put "
                    "what is compared into one record."
                )

    def _comparable(self, count: int) -> tuple[Examples | None, list[list[np.ndarray]]]:
        """Examples, and the gradient of each. Real ones only if it takes no made-up ones."""
        for source in (self.sample, self.examples):
            sample = source.take(slice(count))
            with contextlib.suppress(Exception):
                singles = [self._gradient(sample.take([at]), at) for at in range(sample.count)]
                if all(map(_finite, singles)):
                    return sample, singles
        return None, []

    def _gradient(self, examples: Examples, key: int = 0) -> list[np.ndarray]:
        variables = [variable.value for variable in self.model.trainable_variables]
        with tf.GradientTape() as tape:
            total = ExampleScope(self.model, _KEYS[key]).run(self.loss, examples.as_tensors())
        parts = tape.gradient(total, variables, unconnected_gradients="zero")
        return [np.asarray(tf.convert_to_tensor(part), float) for part in parts]

    def _private_gradient(self, step: PrivateStep, sample: Examples) -> list[np.ndarray]:
        rows = np.arange(step.chunk_size if step.xla else sample.count)
        limits = np.where(rows < sample.count, _NO_CLIPPING, 0).astype(np.float32)
        rows %= sample.count
        weights = [tf.convert_to_tensor(v.value) for v in self.model.trainable_variables]
        chunk = sample.take(rows).as_tensors(), tf.constant(_KEYS[rows]), tf.constant(limits)
        # Loops are traced differently for XLA. Compiling can wait until training.
        tf.function(step.clipped_sums, jit_compile=step.xla, autograph=False).get_concrete_function(
            weights, *chunk
        )
        return [np.asarray(part, float) for part in step.clipped_sums(weights, *chunk)]


def _named_arrays(examples: Examples) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays of numbers, named as in the call of `fit`."""
    for path, part in keras.tree.flatten_with_path(examples._asdict()):
        if part is not None and part.dtype.kind in "iuf" and part.size and path[0] != "share":
            yield path[0] + "".join(f"[{key!r}]" for key in path[1:]), part


def _extreme_rows(part: np.ndarray) -> list[int]:
    """Where an array is lowest and highest; each of its columns, if it has few."""
    columns = part.shape[-1] if part.ndim == 2 and part.shape[-1] <= _MOST_COLUMNS_TRIED else 1
    table, size = part.reshape(-1, columns), _CACHED_VALUES // columns

    def ends(block: np.ndarray) -> np.ndarray:
        by_column = np.ascontiguousarray(block.T)  # Several times faster if it fits the cache.
        return np.r_[by_column.argmin(1), by_column.argmax(1)]

    found = np.unique([at + ends(table[at : at + size]) for at in range(0, len(table), size)])
    return list(map(int, found[ends(table[found])] * columns // part[0].size))


@contextlib.contextmanager
def _watching_labels(losses: list[Any]) -> Iterator[list[str]]:
    """Lists labels on which Keras would train without a word, towards an infinite logit."""
    problems: list[str] = []

    def looking(name: str, call: Any, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        low, high = np.min(labels), np.max(labels)
        if low < -1e-4 or high > 1 + 1e-4:
            problems.append(
                f"{name} takes labels from 0 to 1, but they run from {low:g} to {high:g}. "
                "Number two classes 0 and 1, or use sparse_categorical_crossentropy."
            )
        return call(labels, outputs)

    with contextlib.ExitStack() as changes:  # Only Keras knows which labels go to which loss.
        for loss in losses:
            if getattr(loss, "fn", None) in _TAKE_CHANCES:
                look = functools.partial(looking, loss.fn.__name__, loss.call)
                changes.enter_context(replaced(loss, "call", look))
        yield problems


@contextlib.contextmanager
def _without_zeros(model: keras.Model) -> Iterator[None]:
    """Weights that are all 0 would hide the gradients of the layers before them."""
    zeros = [variable for variable in model.trainable_variables if not variable.numpy().any()]
    rng = np.random.default_rng(0)
    try:
        for variable in zeros:
            variable.assign(rng.normal(0, 0.05, variable.shape))
        yield
    finally:
        for variable in zeros:
            variable.assign(np.zeros(variable.shape))


def _finite(parts: list[np.ndarray]) -> bool:
    return all(np.isfinite(part).all() for part in parts)


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.sum(first * second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-300))
