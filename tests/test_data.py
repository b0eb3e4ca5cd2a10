"""Files as people save them, and arrays."""

import csv
import tracemalloc

import numpy as np
import pytest

import tfaudit
from tfaudit import SettingError
from tfaudit.data import files, tables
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
    "an index saved twice": "".join(
        f"{n or ''},{n or 'Unnamed: 0.1'},{9 - n if n else 'Unnamed: 0'},{line}\n"
        for n, line in enumerate(CLEAN.split())
    ),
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
    "'1_0', which is not a finite": "a,label\n1_0,0\n2,1\n",
    # Stray quotes: never closed, closed by another, in the labels, in the header, in a title.
    "line 2 opens a quote": 'a,label,b\n1,0,"3\n2,1,4\n',
    "line 3 opens a quote": 'a,label\n0,well\n1,"ill\n2,well\n3,ill"\n4,well\n',
    "line 1 opens a quote": 'a,"label\n1,0\n2,1\n',
    "line 2, column 'label' spans several lines": 'a,b,label\n1,2,"ill\n3,well"\n5,6,ill\n',
    "'ill\"', and elsewhere": CLEAN.replace("1e-3,ill", '1e-3,ill"'),
    "characters long": CLEAN.replace("well", "1 2 ill " * 40),
    # No header, though a cell has a name that labels may have.
    "If that is a record, add a header": "31,0.5,ill\n-4,1.25,well\n",
    "no header: line 1": "31,0.5,7,y\n-4,1.25,3,n\n5,1,1,n\n",
    "no header: line 2": "1,n\n2,y\n3,n\n",
    "no header: line 1,": "1,2,y\n3,4,n\n5,6,y\n",
    "line 1 holds a record above": "1,0\na,label\n2,1\n3,0\n",
    "line 5, column 'label' is 'Total'": CLEAN + "34,1.751,Total\n",
    "line 5, column 'label' is 'ill Total'": CLEAN + "38,0.501,ill Total\n1,1,well\n",
    "line 7 looks like a row of totals": "a,label\n1,0\n2,1\n3,1\n4,0\n5,1\n15,3\n",
    "line 6 looks like a row of totals": CLEAN + "1,1,well\n35,2.751,Yhteensä\n",
    "line 2 looks like a row of totals": "a,label\n15,3\n1,0\n2,1\n3,1\n4,0\n5,1\n",
    "could be row numbers or a feature": ",a,label\n0,5,0\n1,6,1\n0,7,0\n",
    "line 2 holds a record above": "a,label\n1,0\n2,1\na,b,label\n1,2,0\n3,4,1\n",
    "last digits were lost": "a,label\n1,9.00E+17\n2,38341003\n",
    "01, and elsewhere stands 1": "a,label\n1,1\n2,01\n3,2\n",
    "'1,000', which is ambiguous": "a;label\n1;1\n2;1,000\n",
    "could be 'class' or 'survived'": "survived,class,age\n0,1,20\n1,2,21\n0,3,22\n",
    "could be 'class' or 'Outcome'": "Outcome,age,class\n0,20,1\n1,21,2\n0,22,3\n",
    "could be 'y' or 'kind'": "x,y,kind\n1,1,0\n2,2,1\n3,3,0\n",
    "only one can be meant. Name the labels with label_column": "y,label\n1,0\n2,1\n",
}
NO_CLASSES = [
    *[(["0", "1"], odd, "is missing") for odd in ("None", "#VALUE!", "#DIV/0!", "<NA>", "-", "")],
    *[(["ill", "well"], odd, "is missing") for odd in ("None", "#NAME?", "nan", "NULL", "Err:502")],
    (["0", "1"], "unknown", "most labels are numbers"),
    (["0", "1"], "l", "most labels are numbers"),
    (["ill", "well"], "12", "most labels are text"),
    (["ill", "well"], "Grand Total", "totals"),
    *[(["ill", "well"], odd, "elsewhere") for odd in ("ILL", "ill\u200b", "<b>ill</b>", "**ill**")],
]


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
        (X, ["a", np.nan, "b"], r"y\[1\] is missing"),
        (X, [0, 1, "1.0"], "elsewhere stands '1'"),
        (X, np.array([0, 1, 9e17]), r"y\[2\].* too large"),
        (X, np.float32([0, 1, 38341003]), r"y\[2\].* too large"),
        (X, np.array([0, 0.5, 1], object), r"y\[1\] is 0.5"),
        (X, np.ma.masked_equal([0, 1, -9], -9), r"y\[2\] is masked"),
        (np.ma.masked_less(X, 0), Y, r"x\[1, 0\] is masked"),
        (X * 1j, Y, "complex"),
        (X, np.array([1, 2, "NaT"], "datetime64[D]"), "datetime64"),
        (X, [b"a", b"\xe9", b"a"], r"y\[1\] is not UTF-8"),
        (X, [[0], [0, 1], [1]], r"y\[0\] is a list"),
        (np.broadcast_to(0.0, (10**6, 10**4)), [0, 1], "past the limit"),
    ],
)
def test_bad_arrays_are_named(x, y, message):
    with pytest.raises(SettingError, match=message):
        to_records(x, y)


def load_labels(tmp_path, labels, source):
    x = np.arange(len(labels))[:, None] % 7
    if source == "table":
        rows = [f"{row[0]},{label}" for row, label in zip(x, labels, strict=True)]
        return load(tmp_path, "\n".join(["a,label", *rows]))
    if source == "archive":
        np.savez(tmp_path / "data.npz", x=x, y=labels)
        return tfaudit.load_data(tmp_path / "data.npz")
    return to_records(x, labels)


@pytest.mark.parametrize("source", ["table", "archive", "list"])
class TestLabels:
    @pytest.mark.parametrize(("usual", "odd", "message"), NO_CLASSES)
    def test_what_is_no_class_is_named(self, tmp_path, source, usual, odd, message):
        with pytest.raises(SettingError, match=rf"(line 6|y\[4\]).*{message}"):
            load_labels(tmp_path, [*usual, *usual, odd, *usual], source)

    @pytest.mark.parametrize(
        "classes",
        [
            (38341003, 900000000000207008, 900000000000207009),
            ("mild", "none", "severe"),
            ("partial", "total"),
            ("1", "2", "3+"),
            ("#1", "#2", "A", "A*", "A+", "A-"),
            ("<=50K", ">50K"),
        ],
    )
    def test_true_classes_stay_apart(self, tmp_path, source, classes):
        data = load_labels(tmp_path, list(classes) * 3, source)
        assert (data.classes, data.y.tolist()) == (classes, list(range(len(classes))) * 3)

    def test_free_text_is_not_listed_as_classes(self, tmp_path, source):
        with pytest.raises(SettingError, match="ids or free text"):
            load_labels(tmp_path, [f"patient {n}" for n in range(30)], source)


@pytest.mark.parametrize("source", ["table", "list"])
def test_labels_beyond_64_bits_keep_their_digits(tmp_path, source):
    labels = (-1, 2**63, 2**63 + 1, 10**30)
    assert load_labels(tmp_path, labels * 2, source).classes == labels


@pytest.mark.parametrize(
    ("content", "options", "label"),
    [
        ("sex,age,class\n0,20,1\n1,21,2\n0,22,1\n", {}, "class"),
        ("Class,age,sex\n1,20,0\n2,21,1\n1,22,0\n", {}, "Class"),
        ("survived,class,age\n0,1,20\n1,2,21\n0,3,22\n", {"label_column": "survived"}, "survived"),
        ("y,age,sex,label\n5,20,0,0\n6,21,1,1\n7,22,0,0\n", {"ignore_columns": "y"}, "label"),
        ("0,1,2\n5,20,1\n6,21,2\n7,22,1\n", {"label_column": "2"}, "2"),
        ("2019,2020,land\n5,20,at\n6,21,be\n7,22,at\n", {"label_column": "land"}, "land"),
    ],
)
def test_the_records_say_which_column_held_the_labels(tmp_path, content, options, label):
    data = load(tmp_path, content, **options)
    assert (data.label_column, data.x.shape, data.y.tolist()) == (label, (3, 2), [0, 1, 0])


@pytest.mark.parametrize("label", ["healthy", "0"])
def test_a_first_record_is_not_taken_for_the_header(tmp_path, label):
    with pytest.raises(SettingError, match="no header"):
        load(tmp_path, f"71,5.5,63,{label}\n24,2.5,89,1\n50,5.1,85,2\n", label_column=label)


def test_a_note_may_span_lines_but_not_records(tmp_path):
    table = 'a,label,note\n1,0,"see\nchart, p. 2"\n2,1,5" tall\n3,0,ok\n'
    assert load(tmp_path, table, ignore_columns="note").x.tolist() == [[1], [2], [3]]
    with pytest.raises(SettingError, match="line 2 opens a quote"):
        load(tmp_path, table.replace('2"', "2"), ignore_columns="note")
    with pytest.raises(SettingError, match="line 6 looks like a row of totals"):
        load(tmp_path, table + "9,7,Total\n", ignore_columns="note")


def test_long_lines_and_cells_are_read(tmp_path):
    limit, width = csv.field_size_limit(), 70_000
    header = ",".join(["note", *(f"c{n}" for n in range(width)), "label"])
    rows = [",".join(["x" * 140_000, *[str(n)] * width, str(n)]) for n in range(2)]
    data = load(tmp_path, "\n".join([header, *rows]), ignore_columns="note")
    assert (data.x.sum(1).tolist(), csv.field_size_limit()) == ([0, width], limit)


def test_a_table_is_not_held_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_CHUNK_CELLS", 1000)
    rows = [f"{n};{n % 9},250;{n % 2}\n" for n in range(30_000)]
    (tmp_path / "data.csv").write_text("".join(["a;b;label\n", *rows, "0;0,5;0\n"]))
    tracemalloc.start()
    data = tfaudit.load_data(tmp_path / "data.csv")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert data.x[[1, -2, -1]].tolist() == [[1, 1.25], [29_999, 2.25], [0, 0.5]]
    assert peak < 4 * (tmp_path / "data.csv").stat().st_size


def test_scores_keep_every_row_or_name_the_line(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("score,poisoned,note\n0.1,yes,a\nnan,no,b\n-inf,yes,c\n")
    np.testing.assert_equal(files.read_scores(path), ([0.1, -np.inf], [np.nan]))
    for last, message in [('1,1,"b\n2,0,c', "line 3 opens"), ("1,2,b", "line 3.* 1 or 0")]:
        path.write_text(f"score,poisoned,note\n0.1,1,a\n{last}\n")
        with pytest.raises(SettingError, match=message):
            files.read_scores(path)


def test_an_archive_with_two_arrays_of_labels_is_refused(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x=X, y=Y, label=[1, 1, 0], y_train=[0])
    with pytest.raises(SettingError, match=r"'y' and 'label'.* label_column"):
        tfaudit.load_data(path)
    data = tfaudit.load_data(path, label_column="Y")
    assert (data.label_column, data.y.tolist()) == ("y", Y)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_damaged_at_any_byte_is_read_rightly_or_refused(tmp_path, save):
    path, refused = tmp_path / "data.npz", 0
    save(path, x=X, y=Y)
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :])
        try:
            data = tfaudit.load_data(path)
        except SettingError:
            refused += 1
        else:
            assert (data.x.tolist(), data.y.tolist()) == (X.tolist(), Y)
    assert refused > len(whole) / 2


def test_a_header_without_some_names_loses_no_record_and_no_feature(tmp_path):
    data = load(tmp_path, ",a,,label\n0,1,35,y\n1,2,71,n\n2,3,48,y\n")
    assert (data.x.tolist(), data.classes) == ([[1, 35], [2, 71], [3, 48]], ("n", "y"))


@pytest.mark.parametrize(("at", "row"), [(2, "Subtotal,3,2"), (6, "Average,3.5,1")])
def test_a_summary_that_an_ignored_column_names_is_no_record(tmp_path, at, row):
    rows = [f"{'Average' if n == 2 else 'Good'},{n},{n % 2}" for n in range(1, 7)]
    assert len(load(tmp_path, "\n".join(["id,a,label", *rows]), ignore_columns="id").x) == 6
    rows.insert(at, row)
    with pytest.raises(SettingError, match=f"line {at + 2} looks like a row of totals"):
        load(tmp_path, "\n".join(["id,a,label", *rows]), ignore_columns="id")


def test_names_may_be_numbers_and_come_in_arrays(tmp_path):
    names = {"classes": np.array([7, 5]), "ignore_columns": np.array([1, 2]), "label_column": 0}
    data = load(tmp_path, "0,1,2,3,4\n5,1,1,8,0\n6,1,1,9,0\n7,1,1,4,0\n", **names)
    assert (data.x.tolist(), data.classes) == ([[8, 0], [4, 0]], (7, 5))
