"""The Keras model that trains privately."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import keras
import numpy as np

from tfaudit import internals
from tfaudit.dp import validation
from tfaudit.dp.keras import preflight
from tfaudit.dp.keras.epochs import FitCall, noise_multiplier
from tfaudit.dp.keras.examples import Examples, gather_examples
from tfaudit.dp.keras.ledger import Charge, Ledger, charges_from, new_tag
from tfaudit.dp.keras.monitoring import Monitor
from tfaudit.dp.keras.optimizer import DPOptimizer
from tfaudit.dp.keras.statement import privacy_statement, why_withheld
from tfaudit.dp.keras.training import CompiledTraining
from tfaudit.dp.layers import paths_of
from tfaudit.errors import SettingError, require_count, require_number
from tfaudit.mechanism import accounting
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import neighbours_named

_log = logging.getLogger("tfaudit")


def make_private(
    model: keras.Model,
    *,
    public: Sequence[keras.Layer | str] = (),
    spent: list[dict[str, Any]] | DPConfig | None = None,
) -> "PrivateModel":
    """A model that trains `model`'s own weights with DP-SGD. `.model` is the plain one.

    Args:
        public: layers, or their names, that were adapted to public data only.
        spent: what today's weights have spent on your data, where tfaudit cannot see it: another
            private model's `budget()`, the `DPConfig` of a loop of your own, or [] for nothing
            more. It is added to what is known, and ε is no longer withheld.
    """
    private = model if isinstance(model, PrivateModel) else PrivateModel(model)
    private._declare(public, spent)
    validation.refuse(private._problems())
    return private


@keras.saving.register_keras_serializable("tfaudit")
class PrivateModel(keras.Model):
    """Compile it with a `DPOptimizer`. Everything but `fit` works as in Keras."""

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        validation.require_model(model)
        super().__init__(**{"name": f"private_{model.name}", "autocast": False, **kwargs})
        self.model = model
        self._ledger = Ledger(model)
        # Where checkpoints of format 1 have their rows.
        self._ledger_variable = internals.checkpoint_listener(self._ledger.load_format_1)
        self._public: frozenset[str] = frozenset()
        self._training: CompiledTraining | None = None
        if hasattr(model, "output_names"):
            self.output_names = model.output_names
        self.built = model.built

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model(inputs, training=training)

    def budget(self) -> list[dict[str, Any]]:
        """What these weights have spent, as plain data for `make_private(model, spent=…)`."""
        return [charge._asdict() for charge in self._ledger.charges()]

    def epsilon(self, delta: float = 1e-5, neighbours: str = "add") -> float:
        """The ε of every step that `fit` has taken on these weights, saved runs included.

        It is inf, and the log says why, if anything else has trained them.
        """
        charges = self._ledger.charges()
        found = accounting.epsilon_spent(
            [charge.spend for charge in charges], delta, neighbours_named(neighbours)
        )
        if reason := self._why_withheld(charges):
            _log.warning("%s", reason)
        return math.inf if reason else found

    def privacy_statement(self, delta: float = 1e-5) -> str:
        """What that ε covers and what it does not, in plain words."""
        charges = self._ledger.charges()
        return self._why_withheld(charges) or privacy_statement(
            charges, delta, sorted(self._public)
        )

    def _why_withheld(self, charges: list[Charge]) -> str | None:
        adapted = " ".join(validation.adapted_problems(self.model, self._public))
        return why_withheld(charges) or (adapted and f"No ε holds: {adapted}") or None

    def _declare(self, public: Sequence[keras.Layer | str], spent: Any) -> None:
        self._public |= paths_of(self.model, public)
        if isinstance(spent, DPConfig):
            fixed_size = spent.sampler.fixed_size
            self._ledger.vouch(
                [Charge(new_tag(), *accounting.spend_of(spent), fixed_size=fixed_size)]
            )
        elif spent is not None:
            self._ledger.vouch(charges_from(spent))

    def _problems(self) -> list[str]:
        adapted = validation.adapted_problems(self.model, self._public)
        return [*validation.model_problems(self.model), *adapted]

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        loss_weights: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not isinstance(optimizer, DPOptimizer):
            raise SettingError(
                "A private model needs optimizer=tfaudit.DPOptimizer(optimizer, l2_norm_clip=…, "
                f"noise_multiplier=…), not {type(optimizer).__name__}."
            )
        # Loss scaling is not needed: one example's loss is not divided by the batch size.
        super().compile(
            optimizer, loss, loss_weights, *args, **{**kwargs, "auto_scale_loss": False}
        )
        self._jit_as_asked = kwargs.get("jit_compile", "auto")
        compiled = {"loss": loss, "loss_weights": loss_weights, "run_eagerly": self.run_eagerly}
        self._training = CompiledTraining(
            self.model, optimizer, {**compiled, "jit_compile": self._jit_as_asked}
        )

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: dict[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
        *,
        target_epsilon: float | None = None,
        delta: float = 1e-5,
        sampling: str = "poisson",
        chunk_size: int | None = None,
        unsafe_training_metrics: bool = False,
    ) -> keras.callbacks.History:
        """Trains with DP-SGD. The arguments that Keras has mean the same, but for `shuffle`,
        which has no effect: `fit` always draws its own batches, of expected size `batch_size`.

        Args:
            target_epsilon: sets the noise so that `epsilon(delta)` ends at or under this.
            delta: for `target_epsilon`, and for the ε in the logs.
            sampling: "poisson", or "shuffle", which costs a far higher ε for the same noise.
            chunk_size: how many examples are in memory at once. It changes no result.
            unsafe_training_metrics: also log the loss and metrics on the training data, after
                each epoch. They are not private.
        """
        if self._training is None:
            raise SettingError("Call compile() before fit().")
        require_number("delta", delta, below=1)
        for name, value in (("steps_per_epoch", steps_per_epoch), ("chunk_size", chunk_size)):
            require_count(name, 1 if value is None else value)
        require_count("epochs", epochs, least=0)
        if target_epsilon is not None:
            require_number("target_epsilon", target_epsilon)
        noise_multiplier(self.optimizer.noise_multiplier, target_epsilon)
        examples, dataset_batch_size = gather_examples(self.model, x, y, sample_weight)
        held_out = bool(validation_split) and validation_data is None
        if held_out:
            examples, last = examples.split(validation_split)
            validation_data = last.for_keras
        examples = _weighted(examples, class_weight)
        if batch_size is None:
            batch_size = min(dataset_batch_size or 32, examples.count)
        epoch = DPConfig(batch_size=batch_size, epochs=1, sampling=sampling, records=examples.count)
        steps = steps_per_epoch or epoch.steps
        epoch = dataclasses.replace(epoch, epochs=math.ceil(steps / epoch.steps))

        self._build_for(examples)
        program = self._training.program(examples, epoch, chunk_size, self._problems())
        if not isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = keras.callbacks.CallbackList(
                callbacks, True, verbose != 0, self, verbose=verbose, epochs=epochs, steps=steps
            )
        monitor = Monitor(
            self,
            callbacks,
            examples.for_keras if unsafe_training_metrics else None,
            validation_data,
            validation_freq,
            {"batch_size": validation_batch_size or batch_size, "steps": validation_steps},
        )
        with self._ledger.training() as before:
            rng = self.optimizer.randomness.generator(1 + len(before))
            run = FitCall(self, program, self._ledger, epoch, steps, delta, held_out, rng)
            try:
                self._train(run, monitor, range(initial_epoch, epochs), target_epsilon)
            except BaseException:
                run.abandon()
                raise
        return self.history

    def _build_for(self, examples: Examples) -> None:
        strategy = self.model.distribute_strategy
        for one in (self.distribute_strategy, strategy):
            validation.validate_strategy(one, self.model, self.optimizer.inner_optimizer)
        with strategy.scope():
            if not self.built:  # From shapes alone, so that no layer learns from a real record.
                self(preflight.synthetic(examples).as_tensors()["x"])
            self.optimizer.build(self.trainable_variables)

    def _train(
        self, run: FitCall, monitor: Monitor, epochs: range, target_epsilon: float | None
    ) -> None:
        callbacks, logs = monitor.callbacks, dict[str, Any]()
        self.stop_training, self._initial_epoch = False, None
        variables = self.trainable_variables
        monitor.begin()
        epochs = range(self._initial_epoch or epochs.start, epochs.stop)  # BackupAndRestore's.
        run.plan(epochs, target_epsilon)
        run.steer(monitor.steering())
        for number in epochs:
            callbacks.on_epoch_begin(number)
            logs = {"epsilon": run.epoch(callbacks)} | monitor.metrics(number)
            callbacks.on_epoch_end(number, logs)
            if self.stop_training:
                run.steer(monitor.steering(stopped=True))
                break
        if run.has_trained:
            self.optimizer.finalize_variable_values(variables)
        callbacks.on_train_end(logs)

    def train_step(self, data: Any) -> NoReturn:
        raise SettingError(
            "A private model trains only on batches that fit draws: no ε holds for others. For a "
            "loop of your own, use tfaudit.private_step."
        )

    def export(self, *args: Any, **kwargs: Any) -> Any:
        """Exports the plain model, for inference."""
        return self.model.export(*args, **kwargs)

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if str(filepath).endswith((".h5", ".hdf5")) and not str(filepath).endswith(".weights.h5"):
            raise SettingError(
                f"Loading only the weights of {filepath} would leave their budget behind. Use "
                "keras.models.load_model, or save as .keras or .weights.h5."
            )
        super().load_weights(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {
            "model": keras.saving.serialize_keras_object(self.model),
            "name": self.name,
            "public": sorted(self._public),
            "budget": self._ledger.serialize(),  # An .h5 file has no other place for it.
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "PrivateModel":
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        private = cls(model, name=config["name"])
        private._public = frozenset(config.get("public", ()))
        if "budget" in config:
            private._ledger.deserialize(config["budget"])
        else:
            private._ledger.expect_format_1()
        return private

    def get_compile_config(self) -> dict[str, Any] | None:
        config = super().get_compile_config()
        return config and {**config, "jit_compile": self._jit_as_asked}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.built = self.model.built  # Keras builds it only after `from_config`.
        if self.built:
            self.optimizer.build(self.trainable_variables)

    def save_own_variables(self, store: Any) -> None:
        self._ledger.stamp()  # For a checkpoint in mid-epoch.
        store["budget"] = np.frombuffer(self._ledger.serialize().encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        names = set(store.keys())
        if not names:
            raise SettingError("These are a plain model's weights: use private.model.load_weights.")
        if "budget" in names:
            self._ledger.deserialize(np.asarray(store["budget"]).tobytes())
        else:
            self._ledger.load_format_1(np.asarray(store["ledger"]))


# An .h5 file names classes without their package.
keras.saving.get_custom_objects().update(PrivateModel=PrivateModel, DPOptimizer=DPOptimizer)


def _weighted(examples: Examples, class_weight: dict[int, float] | None) -> Examples:
    if class_weight:
        return examples.with_class_weights(class_weight)
    weights = [part for part in keras.tree.flatten(examples.sample_weight) if part is not None]
    if any(len(np.unique(part[part > 0])) > 1 for part in weights):
        # Only a weight that is known beforehand may set a clip norm: the largest here is data.
        _log.warning(
            "sample_weight scales each loss before clipping, so it has no effect on an example "
            "whose gradient is still longer than l2_norm_clip. class_weight has no such limit."
        )
    return examples
