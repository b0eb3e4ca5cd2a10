"""DP-SGD for Keras 3 on TensorFlow."""

import keras

from tfaudit.errors import SettingError

if keras.backend.backend() != "tensorflow":
    raise SettingError(
        f"tfaudit needs Keras on TensorFlow, but its backend is {keras.backend.backend()}. "
        "Set KERAS_BACKEND=tensorflow before Keras is imported."
    )
