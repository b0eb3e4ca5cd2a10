"""The models and data of the benchmarks, and the loop that serves timings to the driver."""

import json
import os
import sys
import time

import numpy as np

VOCABULARY, LENGTH, WIDTH, HEADS = 10_000, 64, 64, 4
SHAPES = {
    "lr": (28, 28, 1),
    "fnn": (28, 28, 1),
    "mlp": (28, 28, 1),
    "cnn": (28, 28, 1),
    "cifar": (32, 32, 3),
}
CLASSES = {"lr": 2, "fnn": 2, "mlp": 10, "cnn": 10, "cifar": 10, "text": 2}
HIDDEN = {"lr": (), "fnn": (32,), "mlp": (256, 256)}
CIFAR_FILTERS = (32, 64, 128)


def data(name, records):
    """Random pixels or tokens: a step's cost does not depend on them."""
    rng = np.random.default_rng(0)
    y = rng.integers(CLASSES[name], size=records)
    if name == "text":
        return rng.integers(VOCABULARY, size=(records, LENGTH), dtype=np.int32), y
    return rng.integers(256, size=(records, *SHAPES[name]), dtype=np.uint8) / np.float32(255), y


def keras_model(name):
    """Builds under Keras 2 and 3."""
    import keras
    from keras import layers

    h = inputs = (
        keras.Input((LENGTH,), dtype="int32") if name == "text" else keras.Input(SHAPES[name])
    )
    if name == "text":
        h = layers.Embedding(VOCABULARY, WIDTH)(h)
        h = layers.LayerNormalization()(
            layers.Add()([h, layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(h, h)])
        )
        h = layers.Dense(WIDTH, "relu")(layers.GlobalAveragePooling1D()(h))
    elif name == "cifar":
        for filters in CIFAR_FILTERS:
            h = layers.GroupNormalization(8)(layers.Conv2D(filters, 3, padding="same")(h))
            h = layers.MaxPooling2D()(layers.ReLU()(h))
        h = layers.Dense(128, "relu")(layers.Flatten()(h))
    elif name == "cnn":
        h = layers.MaxPooling2D(2, 1)(layers.Conv2D(16, 8, 2, "same", activation="tanh")(h))
        h = layers.MaxPooling2D(2, 1)(layers.Conv2D(32, 4, 2, activation="tanh")(h))
        h = layers.Dense(32, "tanh")(layers.Flatten()(h))
    else:
        h = layers.Flatten()(h)
        for units in HIDDEN[name]:
            h = layers.Dense(units, "relu")(h)
    return keras.Model(inputs, layers.Dense(CLASSES[name])(h))


def steps_per_second(run, seconds):
    """`run(n)` takes n steps. After warm-up, the faster of two timings."""
    run(1)
    began = time.perf_counter()
    run(1)
    steps, rates = 1, [1 / (time.perf_counter() - began)]
    for _ in range(2 if rates[0] > 1 / seconds else 0):
        steps = max(int(max(rates) * seconds / 2), 1)
        began = time.perf_counter()
        run(steps)
        rates.append(steps / (time.perf_counter() - began))
    return max(rates)


def serve(make_run):
    """Answers each "prepare" with whether the mode works, and each "time" with a rate."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        request = json.loads(line)
        try:
            if "model" in request:
                run = make_run(**request)
                run(1)
                reply = 1
            else:
                reply = steps_per_second(run, request["seconds"])
        except Exception as error:  # This mode does not support this model.
            reply = f"{type(error).__name__}: {error}"[:200]
        print(json.dumps(reply), file=replies, flush=True)
