"""Public data by name: scikit-learn's digits, and classification sets of TFDS."""

import math
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfaudit.data.records import (
    MAX_VALUES,
    Records,
    did_you_mean,
    find_classes,
    require_enough,
    require_finite,
    require_room,
)
from tfaudit.errors import SettingError

DEFAULT_SIZE = 6000  # The paper's. A bound depends on the sampling rate, not on the size as such.
_IMAGE_SIDE = 32  # For sets whose images vary in size.
_WORD_BUCKETS = 1024
_BATCH_VALUES = 2**22  # tf.data sets aside a whole batch, however few records come.


def load_digits(classes: Sequence[object] | None, size: int | None) -> Records:
    from sklearn import datasets

    x, y = datasets.load_digits(return_X_y=True)
    images = (x / 16).astype(np.float32).reshape(-1, 8, 8, 1)
    records = Records(images, y.astype(np.int32), tuple(range(10)), "digits")
    return records.select(classes, size).published()


def load_tfds(
    name: str, data_dir: str | None, classes: Sequence[object] | None, size: int | None
) -> Records:
    """The first records of the training split. Only those are decoded."""
    import tensorflow as tf

    builder = _builder(name, data_dir)
    features = builder.info.features
    inputs, label = _supervised_keys(name, builder.info)
    names = features[label].names
    chosen = find_classes(names, classes)
    splits = builder.info.splits
    require_enough(size, splits.total_num_examples)
    split = "train" if "train" in splits else next(iter(splits))
    limit = size or DEFAULT_SIZE
    rows = _rows(builder, split, inputs)
    rows = rows.filter(lambda row: tf.reduce_any(tf.cast(row[label], tf.int32) == chosen))
    dataset = rows.take(limit).map(
        lambda row: (_as_input(name, features[inputs], row[inputs]), row[label]), tf.data.AUTOTUNE
    )
    values = math.prod(dataset.element_spec[0].shape)
    try:
        if limit * values > MAX_VALUES:  # There may be fewer records. Count them, undecoded.
            require_room(int(rows.take(limit).reduce(0, lambda count, _: count + 1)), values)
        batches = list(dataset.batch(min(_BATCH_VALUES // values + 1, 1024)).as_numpy_iterator())
    except tf.errors.OpError as error:
        raise SettingError(f"Cannot read {name} in {builder.data_dir}: {error.message}") from None
    if not batches:
        raise SettingError(f"{name} has no labelled record of these classes.")
    x, y = (np.concatenate(parts) for parts in zip(*batches, strict=True))
    require_finite(x, f"In {name}, x")
    records = Records(x, y.astype(np.int32), tuple(names), name).select(classes, size)
    return records.published() if _ships_with_tfds(builder.name) else records


def _ships_with_tfds(name: str) -> bool:
    """A team can keep its own records in the same format, under a name of its own."""
    import tensorflow_datasets as tfds

    if name not in tfds.list_builders(with_community_datasets=False):
        return False
    module = tfds.builder_cls(name).__module__
    return module.startswith("tensorflow_datasets.") and ".core." not in module


def _rows(builder: Any, split: str, inputs: str) -> Any:
    """The split as a tf.data set, with its images undecoded."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    is_image = isinstance(builder.info.features[inputs], tfds.features.Image)
    decoders = {inputs: tfds.decode.SkipDecoding()} if is_image else {}
    if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        return builder.as_dataset(split, decoders=decoders)
    raw = tfds.decode.DeserializeMethod.RAW_BYTES  # TFDS offers no tf.data set for this format.
    source = builder.as_data_source(split, deserialize_method=raw)
    return tf.data.Dataset.from_generator(
        lambda: iter(source), output_signature=tf.TensorSpec((), tf.string)
    ).map(lambda row: builder.info.features.deserialize_example(row, decoders=decoders))


def is_prepared(name: str, data_dir: str | None = None) -> bool:
    """Whether the data set is on this machine, judged without touching the network."""
    root = data_dir or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")
    folder = pathlib.Path(root).expanduser() / name.split(":")[0]
    return any(any(folder.glob(f"{depth}/dataset_info.json")) for depth in ("[0-9]*", "*/[0-9]*"))


def _builder(name: str, data_dir: str | None) -> Any:
    import tensorflow_datasets as tfds

    # For a name that it does not know, TFDS would ask the network.
    base = re.split("[/:]", name)[0]
    if not (base and is_prepared(name, data_dir)):
        known = [*tfds.list_builders(with_community_datasets=False), "digits"]
        if base not in known:
            raise SettingError(
                f"Unknown data set {name!r}: it is neither a file nor a name in TFDS."
                + did_you_mean(name, known)
            )
    try:
        builder = tfds.builder(name, data_dir=data_dir and os.path.expanduser(data_dir))
        if not builder.is_prepared():
            _supervised_keys(name, builder.info)  # Refuse before a long download.
            builder.download_and_prepare()
    except SettingError:
        raise
    except Exception as error:  # TFDS has no common base class for its errors.
        reason = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise SettingError(f"TFDS could not prepare {name}: {reason}") from error
    return builder


def _supervised_keys(name: str, info: Any) -> tuple[str, str]:
    import tensorflow_datasets as tfds

    def is_label(key: str) -> bool:
        return type(info.features[key]) is tfds.features.ClassLabel

    unnamed = sorted(info.features, key=is_label)
    keys = info.supervised_keys or (unnamed if len(unnamed) == 2 else ("image", "label"))
    named = len(keys) == 2 and all(isinstance(key, str) and key in info.features for key in keys)
    if not named or not is_label(keys[1]):
        raise SettingError(f"{name} is not a classification set with one input and one label.")
    return keys[0], keys[1]


def _as_input(name: str, feature: Any, value: Any) -> Any:
    """Images in [0, 1], text as a hashed bag of words, and columns side by side."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    if isinstance(feature, tfds.features.Image):
        image = feature.decode_example(value)
        scaled = tf.cast(image, tf.float32) / (image.dtype.max if image.dtype.is_integer else 1)
        fixed = scaled.shape.is_fully_defined()
        return scaled if fixed else tf.image.resize(scaled, [_IMAGE_SIDE] * 2, antialias=True)
    if isinstance(value, dict):
        columns = [_as_input(name, feature[key], value[key]) for key in sorted(value)]
        return tf.concat([tf.reshape(column, [-1]) for column in columns], 0)
    if value.dtype == tf.string:
        words = tf.strings.split(tf.strings.lower(value))
        buckets = tf.strings.to_hash_bucket_fast(words, _WORD_BUCKETS)
        return tf.math.l2_normalize(
            tf.math.unsorted_segment_sum(tf.ones_like(buckets, tf.float32), buckets, _WORD_BUCKETS)
        )
    if not value.shape.is_fully_defined():
        raise SettingError(f"The inputs of {name} vary in size. Save them at one size as .npz.")
    return tf.cast(value, tf.float32)
