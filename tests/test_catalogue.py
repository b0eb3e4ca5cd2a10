"""TFDS sets of each kind, made up here."""

import dataclasses

import numpy as np
import pytest
import tensorflow_datasets as tfds

import tfaudit
from tfaudit import SettingError
from tfaudit.data import catalogue, records

KINDS = {
    "images of any size": (
        tfds.features.Image(),
        lambda n: np.full((5 + n, 7, 3), 255, np.uint8),
        (32, 32, 3),
    ),
    "large images": (
        tfds.features.Image(shape=(400, 400, 3)),
        lambda n: np.full((400, 400, 3), 255, np.uint8),
        (400, 400, 3),
    ),
    "text": (tfds.features.Text(), lambda n: "Word " * (n + 1), (1024,)),
    "columns": ({"a": np.float32, "b": np.int64}, lambda n: {"a": 1.0, "b": 1}, (2,)),
}


def store(folder, feature, value, file_format="tfrecord"):
    tfds.dataset_builders.store_as_tfds_dataset(
        name="made_up",
        version="1.0.0",
        data_dir=folder,
        features=tfds.features.FeaturesDict(
            {"input": feature, "kind": tfds.features.ClassLabel(names=["p", "q", "r"])}
        ),
        split_datasets={"train": [(n, {"input": value(n), "kind": n % 3}) for n in range(9)]},
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        disable_shuffling=True,
        file_format=file_format,
    )
    return lambda **options: tfaudit.load_data("made_up", data_dir=str(folder), **options)


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["tfrecord", "array_record", "parquet"])
@pytest.mark.parametrize("kind", KINDS)
def test_sets_of_each_kind_load_by_name(tmp_path, kind, file_format):
    feature, value, shape = KINDS[kind]
    data = store(tmp_path, feature, value, file_format)(classes=["r", "0"])
    assert (data.x.shape, data.classes, data.y.tolist()) == ((6, *shape), ("r", "p"), [1, 0] * 3)
    assert data.x.max() == pytest.approx(1)


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_named(tmp_path, odd):
    load = store(tmp_path, {"a": np.float32}, lambda n: {"a": odd if n == 4 else 1.0})
    with pytest.raises(SettingError, match=rf"In made_up, x\[4, 0\] is {odd}"):
        load()


def test_the_limit_holds_for_the_records_that_are_kept(tmp_path, monkeypatch):
    load = store(tmp_path, *KINDS["columns"][:2])
    for module in (catalogue, records):
        monkeypatch.setattr(module, "MAX_VALUES", 12)
    assert len(load(classes=["p", "q"]).x) == 6
    with pytest.raises(SettingError, match="9 records of 2 features are past the limit"):
        load()


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_a_damaged_set_is_named(tmp_path, file_format):
    load = store(tmp_path, *KINDS["columns"][:2], file_format)
    [shard] = tmp_path.rglob("made_up-train*")
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(SettingError, match="Cannot read made_up"):
        load()


def test_a_set_of_ones_own_is_not_public(tmp_path):
    assert not store(tmp_path, *KINDS["columns"][:2])().public
    assert catalogue._ships_with_tfds("cifar10")


def test_public_records_are_public_no_more_once_others_join_them():
    data = tfaudit.load_data("digits", classes=(3, 8))
    assert data.public
    assert not dataclasses.replace(data, x=data.x[::-1] + 1).public
    data.x[0] = 5
    assert not data.public
