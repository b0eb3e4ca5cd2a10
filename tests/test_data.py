"""Files as people save them, arrays, and TFDS features."""

import numpy as np
import pytest

import tfaudit
from tfaudit import SettingError
from tfaudit.data import files
from tfaudit.data.loading import to_records

CLEAN = "age,dose,label\n31,0.5,ill\n-4,1.25,well\n7,1e-3,ill\n"
X, Y = np.float32([[31, 0.5], [-4, 1.25], [7, 1e-3]]), [0, 1, 0]
VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("0.5", '"0,5"').replace("1.25", '"1,25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and Windows line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "titles": "Trial 4, by label\nExported 2026,,\nlabel\n\n" + CLEAN,
    "letter case and spaces": CLEAN.replace("label", " LABEL ").replace(",", ", "),
    "padded rows": CLEAN.replace("\n", ",,\n"),
    "an index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.split())),
}
REFUSED = {
    "line 3, column 'dose' is missing": CLEAN.replace("1.25", ""),
    "line 3, column 'dose' is missing.": CLEAN.replace("1.25", "NaN"),
    "line 2, column 'age' holds 'old'": CLEAN.replace("31", "old"),
    "line 3, column 'label' is missing": CLEAN.replace("well", ""),
    "line 3 has 4 cells": CLEAN.replace("1.25", "1,25"),
    "line 4 has 2 cells": CLEAN.replace("7,", ""),
    "'1,250', which is ambiguous": "a;label\n1,250;0\n3;1\n",
    "ambiguous": "a;b;label\n1,5;2.5;0\n3;1;1\n",
    "no column 'label'; its columns are: age, dose, state": CLEAN.replace("label", "state"),
    "only one can be meant": CLEAN.replace("age", "Label"),
    "'Ill', and elsewhere stands 'ill'": CLEAN.replace("1e-3,ill", "1e-3,Ill"),
    "labels must be classes": "a,label\n1,0.5\n2,1\n",
    "no rows": "a,label\n",
    "no column 'label'": "",
}


def load(tmp_path, content, name="data.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tfaudit.load_data(tmp_path / name, **options)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_gives_the_clean_arrays(tmp_path, name):
    data = load(tmp_path, VARIANTS[name])
    np.testing.assert_array_equal(data.x, X)
    assert (data.y.tolist(), data.classes, data.public) == (Y, ("ill", "well"), False)


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_read_is_named(tmp_path, message):
    with pytest.raises(SettingError) as refusal:
        load(tmp_path, REFUSED[message])
    assert message in str(refusal.value)


def test_the_label_column_classes_and_size_can_be_chosen(tmp_path):
    data = load(
        tmp_path,
        "kind,a\n10,1\n30,2\n20,3\n10,4\n",
        "d.TSV",
        label_column="Kind",
        classes=["30", "10"],
        train_size=2,
    )
    assert (data.x.tolist(), data.y.tolist(), data.classes) == ([[1], [2]], [1, 0], (30, 10))
    with pytest.raises(SettingError, match="not UTF-8"):
        load(tmp_path, CLEAN.encode("utf-16"))


def test_columns_that_are_no_features_can_be_left_out(tmp_path):
    named = "".join(f"{i},{line}\n" for i, line in zip(("Id", *"abc"), CLEAN.split(), strict=True))
    with pytest.raises(SettingError, match=r"column 'Id' holds 'a'.* ignore_columns"):
        load(tmp_path, named)
    np.testing.assert_array_equal(load(tmp_path, named, ignore_columns="id").x, X)
    np.testing.assert_array_equal(load(tmp_path, named, ignore_columns=["ID", "age"]).x, X[:, 1:])
    with pytest.raises(SettingError, match=r"no column 'doze'\. Did you mean 'dose'"):
        load(tmp_path, named, ignore_columns=["id", "doze"])
    with pytest.raises(SettingError, match=r"is for \.csv"):
        tfaudit.load_data("digits", ignore_columns=["id"])


def test_archives_hold_plain_arrays_within_the_limit(tmp_path):
    path = tmp_path / "data.npz"
    np.savez_compressed(path, X=np.full((3, 2, 2), 51, np.uint8), labels=Y)
    np.testing.assert_allclose(tfaudit.load_data(path).x, np.full((3, 2, 2), 0.2))
    np.savez(path, scores_with=[1.0], scores_without=[np.nan, 2])
    assert [len(side) for side in files.read_scores(path)] == [1, 2]
    with pytest.raises(SettingError, match="no array 'x'"):
        tfaudit.load_data(path)
    np.savez(path, x=X, y=np.array([{}, {}, {}]))
    with pytest.raises(SettingError, match="plain NumPy arrays"):
        tfaudit.load_data(path)
    with pytest.raises(SettingError, match="plain NumPy arrays"):
        load(tmp_path, CLEAN, "text.npz")


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1, np.nan], [2, 3]], [0, 1], r"x\[0, 1\] is nan"),
        (X, [0, 1], "3 records, but y has 2"),
        (X, [1, 1, 1], "two classes"),
        (X, [0.5, 1, 0], r"y\[0\] is 0.5"),
        (X, ["a", None, "b"], r"y\[1\] is missing"),
        (X, np.ones((3, 2)), "row 0 is not one-hot"),
        (np.broadcast_to(0.0, (10**6, 10**4)), [0, 1], "past the limit"),
    ],
)
def test_bad_arrays_are_named(x, y, message):
    with pytest.raises(SettingError, match=message):
        to_records(x, y)


@pytest.mark.parametrize("kind", ["images of any size", "text", "columns"])
def test_tfds_sets_of_each_kind_load_by_name(tmp_path, kind):
    import tensorflow_datasets as tfds

    feature, value, shape = {
        "images of any size": (
            tfds.features.Image(),
            lambda n: np.full((5 + n, 7, 3), 255, np.uint8),
            (32, 32, 3),
        ),
        "text": (tfds.features.Text(), lambda n: "Word " * (n + 1), (1024,)),
        "columns": ({"a": np.float32, "b": np.int64}, lambda n: {"a": 1.0, "b": 1}, (2,)),
    }[kind]
    tfds.dataset_builders.store_as_tfds_dataset(
        name="made_up",
        version="1.0.0",
        data_dir=tmp_path,
        features=tfds.features.FeaturesDict(
            {"input": feature, "kind": tfds.features.ClassLabel(names=["p", "q", "r"])}
        ),
        split_datasets={"train": [(n, {"input": value(n), "kind": n % 3}) for n in range(9)]},
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        disable_shuffling=True,
    )
    data = tfaudit.load_data("made_up", data_dir=str(tmp_path), classes=["r", "0"])
    assert (data.x.shape, data.classes, data.y.tolist()) == ((6, *shape), ("r", "p"), [1, 0] * 3)
    assert data.x.max() == pytest.approx(1)
