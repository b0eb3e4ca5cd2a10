"""TensorFlow Privacy 0.9, used as its documentation shows. Keras's `fit` shuffles.

Name one as `--trainer=tf_privacy:dp_model`, with `--python` pointing at its environment.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
import tensorflow_privacy
from tensorflow_privacy.privacy.fast_gradient_clipping import layer_registry


def keras_optimizer(model: Any, loss: Any, x: Any, y: Any, config: Any) -> None:
    _fit_with(tensorflow_privacy.DPKerasSGDOptimizer, model, loss, x, y, config)


def vectorized_optimizer(model: Any, loss: Any, x: Any, y: Any, config: Any) -> None:
    _fit_with(tensorflow_privacy.VectorizedDPKerasSGDOptimizer, model, loss, x, y, config)


def dp_model(model: Any, loss: Any, x: Any, y: Any, config: Any) -> None:
    """`DPModel` with its fast clipping, on the layers of `model`."""

    class MeanLoss(tf.keras.losses.Loss):
        """DPModel rebuilds its loss from the class."""

        def call(self, labels: Any, outputs: Any) -> Any:
            return loss(labels, outputs)

    private = tensorflow_privacy.DPModel(
        config.l2_norm_clip,
        config.noise_multiplier,
        layer_registry=layer_registry.make_default_layer_registry(),
        use_xla=False,
        inputs=model.input,
        outputs=model.output,
    )
    private.compile(tf.keras.optimizers.legacy.SGD(config.learning_rate), MeanLoss())
    private.fit(x, y, batch_size=config.batch_size, epochs=config.epochs, verbose=0)


def _fit_with(optimizer_class: Any, model: Any, loss: Any, x: Any, y: Any, config: Any) -> None:
    optimizer = optimizer_class(
        l2_norm_clip=config.l2_norm_clip,
        noise_multiplier=config.noise_multiplier,
        learning_rate=config.learning_rate,
    )
    model.compile(optimizer, loss)
    model.fit(x, y, batch_size=config.batch_size, epochs=config.epochs, verbose=0)
