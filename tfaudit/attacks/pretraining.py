"""Layers pretrained on public images, for audits of transfer learning on CIFAR-10."""

import os
import pathlib

from tfaudit.data import catalogue

_EPOCHS = 6
_FEATURES = 64


def cache_folder() -> pathlib.Path:
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tfaudit"


def pretrained_layers(data_dir: str | None = None, *, verbose: bool = False) -> pathlib.Path:
    """The path of a small convolutional net without its classifier, trained on first use.

    It learns from CIFAR-100 if TFDS has it on this machine. Otherwise it learns from classes 2
    to 9 of CIFAR-10, which leaves classes 0 and 1 for the audit.
    """
    hundred = catalogue.is_prepared("cifar100", data_dir)
    path = cache_folder() / ("cifar100.keras" if hundred else "cifar10-classes-2-to-9.keras")
    if path.exists():
        return path

    import keras
    from keras import layers

    if hundred:
        data = catalogue.load_tfds("cifar100", data_dir, None, 50_000)
    else:
        data = catalogue.load_tfds("cifar10", data_dir, range(2, 10), 40_000)

    def seeded(seed: int) -> dict[str, object]:
        return {"activation": "relu", "kernel_initializer": keras.initializers.HeNormal(seed)}

    front = keras.Sequential(
        [
            keras.Input(data.x.shape[1:]),
            layers.Rescaling(4.0, -2.0),
            layers.Conv2D(16, 3, padding="same", **seeded(1)),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, padding="same", **seeded(2)),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, padding="same", **seeded(3)),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(_FEATURES, kernel_initializer=keras.initializers.GlorotNormal(4)),
            # Features of norm 4, so that the paper's learning rate suits them.
            layers.UnitNormalization(),
            layers.Rescaling(4.0),
        ],
        name="pretrained",
    )
    classifier = layers.Dense(
        len(data.classes), kernel_initializer=keras.initializers.GlorotNormal(5)
    )
    model = keras.Sequential([front, classifier])
    model.compile(
        "adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
    )
    model.fit(
        data.x, data.y, batch_size=128, epochs=_EPOCHS, shuffle=False, verbose=2 if verbose else 0
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{os.getpid()}.keras")
    front.save(unfinished)
    unfinished.replace(path)
    return path
