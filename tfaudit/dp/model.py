"""The Keras model that trains privately."""

import dataclasses
import math
from typing import Any, NoReturn

import keras
import numpy as np

from tfaudit.bounds import upper
from tfaudit.config import DPConfig
from tfaudit.dp.epochs import Run
from tfaudit.dp.examples import gather_examples
from tfaudit.dp.ledger import Ledger
from tfaudit.dp.optimizer import DPOptimizer
from tfaudit.dp.statement import privacy_statement
from tfaudit.dp.training import Training
from tfaudit.dp.validation import validate_model, validate_strategy
from tfaudit.errors import SettingError, require_count, require_number


def make_private(model: keras.Model) -> "PrivateModel":
    """A model that trains `model`'s own weights with DP-SGD. `.model` is the plain one."""
    return model if isinstance(model, PrivateModel) else PrivateModel(model)


@keras.saving.register_keras_serializable("tfaudit")
class PrivateModel(keras.Model):
    """Compile it with a `DPOptimizer`. Everything but `fit` works as in Keras."""

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        validate_model(model)
        super().__init__(**{"name": f"private_{model.name}", "autocast": False, **kwargs})
        self.model = model
        self._ledger = Ledger(model)
        self._ledger_variable = self._ledger.variable  # For tf.train.Checkpoint to find.
        self._training: Training | None = None
        if hasattr(model, "output_names"):
            self.output_names = model.output_names
        self.built = model.built

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model(inputs, training=training)

    def epsilon(self, delta: float = 1e-5, neighbours: str = "add") -> float:
        """The ε of every step that `fit` has taken on these weights, saved runs included."""
        return upper.epsilon_spent(self._ledger.spends(), delta, neighbours)

    def privacy_statement(self, delta: float = 1e-5) -> str:
        """What that ε covers and what it does not, in plain words."""
        return privacy_statement(self._ledger.spends(), delta)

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
        self._training = Training(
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
        validate_model(self.model)
        validate_strategy(self.distribute_strategy)
        require_number("delta", delta, below=1)
        for name, value in (("steps_per_epoch", steps_per_epoch), ("chunk_size", chunk_size)):
            require_count(name, 1 if value is None else value)
        require_count("epochs", epochs, least=0)
        examples, dataset_batch_size = gather_examples(self.model, x, y, sample_weight)
        if validation_split and validation_data is None:
            examples, held_out = examples.split(validation_split)
            validation_data = keras.utils.pack_x_y_sample_weight(*held_out)
        if class_weight:
            examples = examples.with_class_weights(class_weight)
        if batch_size is None:
            batch_size = min(dataset_batch_size or 32, examples.count)
        epoch = DPConfig(batch_size=batch_size, epochs=1, sampling=sampling, records=examples.count)
        steps = steps_per_epoch or epoch.steps
        epoch = dataclasses.replace(epoch, epochs=math.ceil(steps / epoch.steps))
        epoch = self._with_noise(epoch, steps, epochs - initial_epoch, target_epsilon, delta)

        run = Run(self, self._training, self._ledger, examples, epoch, steps, chunk_size)
        if not isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = keras.callbacks.CallbackList(
                callbacks, True, verbose != 0, self, verbose=verbose, epochs=epochs, steps=steps
            )
        self.stop_training = False
        callbacks.on_train_begin()
        logs: dict[str, Any] = {}
        for number in range(getattr(self, "_initial_epoch", None) or initial_epoch, epochs):
            callbacks.on_epoch_begin(number)
            logs = {"epsilon": run.epoch(callbacks, delta)}
            if unsafe_training_metrics:
                logs |= self._metrics_on(tuple(examples), batch_size=batch_size)
            due = (
                number + 1 in validation_freq
                if isinstance(validation_freq, list)
                else (number + 1) % validation_freq == 0
            )
            if validation_data is not None and due:
                options = {
                    "batch_size": validation_batch_size or batch_size,
                    "steps": validation_steps,
                }
                found = self._metrics_on(validation_data, callbacks=callbacks, **options)
                logs |= {f"val_{name}": value for name, value in found.items()}
            callbacks.on_epoch_end(number, logs)
            if self.stop_training:
                break
        self.optimizer.finalize_variable_values(self.trainable_variables)
        callbacks.on_train_end(logs)
        return self.history

    def _with_noise(
        self, epoch: DPConfig, steps: int, epochs: int, target_epsilon: float | None, delta: float
    ) -> DPConfig:
        multiplier = self.optimizer.noise_multiplier
        if (multiplier is None) == (target_epsilon is None):
            raise SettingError(
                "Give either the optimizer a noise_multiplier, or fit a target_epsilon."
            )
        if target_epsilon is not None:
            spend = upper.spend_of(epoch, steps)
            planned = spend._replace(repeats=spend.repeats * max(epochs, 1))
            multiplier = upper.noise_for(
                planned, target_epsilon, delta, spent=self._ledger.spends()
            )
        return dataclasses.replace(
            epoch, l2_norm_clip=self.optimizer.l2_norm_clip, noise_multiplier=multiplier
        )

    def _metrics_on(self, data: Any, **options: Any) -> dict[str, Any]:
        parts = keras.utils.unpack_x_y_sample_weight(data)
        found = self.evaluate(
            parts[0], parts[1], sample_weight=parts[2], verbose=0, return_dict=True, **options
        )
        self.reset_metrics()  # Their state would be saved with the model.
        return found

    def train_step(self, data: Any) -> NoReturn:
        raise SettingError(
            "A private model trains only on batches that fit draws: no ε holds for others. For a "
            "loop of your own, use tfaudit.private_step."
        )

    def get_config(self) -> dict[str, Any]:
        return {"model": keras.saving.serialize_keras_object(self.model), "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "PrivateModel":
        model = keras.saving.deserialize_keras_object(config["model"], custom_objects)
        return cls(model, name=config["name"])

    def get_compile_config(self) -> dict[str, Any] | None:
        config = super().get_compile_config()
        return config and {**config, "jit_compile": self._jit_as_asked}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built:
            self.optimizer.build(self.trainable_variables)

    def save_own_variables(self, store: Any) -> None:
        store["ledger"] = self._ledger.rows()

    def load_own_variables(self, store: Any) -> None:
        self._ledger.merge(np.asarray(store["ledger"]))
