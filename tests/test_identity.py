"""One description says which audit a folder holds, and Python gets the defaults of the flags."""

import contextlib
import dataclasses
import json
import shutil
import sqlite3

import numpy as np
import pytest

import tfaudit
from tfaudit import SettingError, StorageError, run
from tfaudit.audits.keywords import Keywords
from tfaudit.audits.session import Session
from tfaudit.audits.settings import Settings
from tfaudit.audits.training import Cell, Training
from tfaudit.trials import folders
from tfaudit.trials.identity import Identity, Part, parts_of, setting
from tfaudit.trials.store import Store, Trial


@dataclasses.dataclass(frozen=True)
class LaterSettings(Settings):
    warm_up: int = setting(0, "A setting of a later release.")


@dataclasses.dataclass(frozen=True)
class LaterConfig(tfaudit.DPConfig):
    momentum: float = 0.0


def identity(settings, **more):
    return Identity(parts_of(settings), **more)


def fill(folder, described):
    with contextlib.closing(Store(folder, described)) as store:
        store.add("arm", {0: Trial(np.ones(1), None)}, 1.0)
    return folder


def test_a_new_setting_strands_no_folder_and_another_value_of_it_is_another_audit(tmp_path):
    def folder(settings):
        return folders.find(tmp_path / "data", [identity(settings)])

    stored = fill(folder(Settings(seed=1)), identity(Settings(seed=1)))
    assert folder(LaterSettings(seed=1)) == stored != folder(LaterSettings(seed=1, warm_up=2))
    fill(stored, identity(LaterSettings(seed=1)))
    with pytest.raises(SettingError, match="warm_up was 0 and is now 2"):
        Store(stored, identity(LaterSettings(seed=1, warm_up=2)))
    assert identity(LaterSettings()).settings()["warm_up"] == 0


def test_a_setting_or_a_version_that_is_not_known_fails_closed(tmp_path):
    fill(tmp_path, identity(LaterSettings(warm_up=2)))
    with pytest.raises(SettingError, match="warm_up was 2"):
        Store(tmp_path, identity(Settings()))
    with contextlib.closing(sqlite3.connect(tmp_path / "trials.sqlite")) as db, db:
        db.execute("UPDATE notes SET value = ? WHERE name = 'identity'", ['{"version": 3}'])
    with pytest.raises(StorageError, match="Upgrade"):
        Store(tmp_path, identity(Settings()))


def test_another_question_gets_another_default_folder_but_may_share_a_named_one(tmp_path):
    usual, few, elsewhere = (identity(Settings(**s)) for s in ({}, {"trials": 9}, {"workers": 2}))
    assert usual.name() == elsewhere.name() == identity(Settings(init_scale=1)).name() != few.name()
    assert identity(Settings(init_scale=2)).name() == identity(Settings(init_scale=2.0)).name()
    for described in (usual, few, elsewhere):
        fill(tmp_path, described)


def test_a_folders_name_tells_nothing_of_private_records_and_keeps_them_apart(tmp_path):
    first, second = (identity(Settings(), data=Part(name, secret=b"key")) for name in "ab")
    assert first.name() == second.name()
    stored = fill(folders.find(tmp_path / "data", [first]), first)
    other = fill(folders.find(tmp_path / "data", [second]), second)
    assert other.name == f"{stored.name}-2"
    assert [folders.find(tmp_path / "data", [one]) for one in (first, second)] == [stored, other]


def test_a_folder_under_an_older_default_name_is_found_by_what_it_holds(tmp_path):
    older = fill(tmp_path / "data-57d76b04", identity(Settings(seed=1)))

    def found(**settings):
        return folders.find(tmp_path / "data", [identity(LaterSettings(**settings))]) == older

    assert (found(seed=1), found(seed=2), found(seed=1, warm_up=1)) == (True, False, False)
    (older / "result.json").write_text(json.dumps({"settings": {"trials": 10}}))
    assert (found(seed=1, trials=10), found(seed=1)) == (True, False)


@pytest.mark.slow
def test_the_paired_audit_keeps_the_folder_that_it_had_as_the_default(tmp_path, monkeypatch):
    """Another name would strand users' trials."""

    def tell_folder(session, cell, *_):
        raise LookupError(cell.settings.folder.name)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Session, "audit", tell_folder)
    run.FLAGS.unparse_flags()
    run.FLAGS(["run", "--attack=clipbkd"])
    with pytest.raises(LookupError, match="digits-03ad07f9c0"):
        run.audit("")


def test_the_cells_of_a_released_sweep_are_found_even_with_a_new_setting(released, tmp_path):
    shutil.copytree(released / "sweep", tmp_path, dirs_exist_ok=True)

    def cell(**more):
        config = LaterConfig(1.0, 2.0, 50, 5, records=357, **more)
        return Cell(config, Settings()).within(tmp_path).settings.folder

    assert cell().name == "noise2-clip1-fixed-b0c8d8"
    assert not cell(momentum=0.9).exists()


def test_every_setting_is_a_typed_keyword_a_flag_and_in_the_reference(repository):
    fields = {field.name for group in (Settings, Training) for field in dataclasses.fields(group)}
    assert fields == set(Keywords.__annotations__) <= set(run.FLAGS)
    reference = (repository / "docs/reference.md").read_text()
    assert [name for name in fields if f"`--{name}`" not in reference] == []


@pytest.mark.slow
def test_python_and_the_flags_run_the_same_audit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = "--classes=3,8 --epochs=1 --trials=4 --attack=backdoor --claimed_epsilon=2"
    run.FLAGS.unparse_flags()
    run.FLAGS(["run", *flags.split()])
    by_flags, announced = run.audit(""), capsys.readouterr().out
    settings = {"epochs": 1, "trials": 4, "poison": "backdoor", "claimed_epsilon": 2}
    result = tfaudit.audit("lr", tfaudit.load_data(classes=(3, 8)), progress=True, **settings)
    assert result.scores_with == by_flags.scores_with
    assert result.settings == by_flags.settings | {"output_dir": None}
    assert (result.settings["batch_size"], result.epsilon_upper) == (89, pytest.approx(2, rel=0.01))
    assert capsys.readouterr().out == announced != ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": tfaudit.DPConfig(), "epochs": 2}, "give it or epochs"),
        ({"noise_multiplier": [1, 2]}, "call tfaudit.sweep"),
        ({"noise_multiplier": 1, "epsilon": 1}, "not both"),
        ({"claimed_epsilon": 0}, "No noise gives"),
        ({"noise_multiplier": 1}, "build_model must be lr, fnn, cnn"),
    ],
)
def test_training_that_is_unclear_is_refused(digits, arguments, message):
    with pytest.raises(SettingError, match=message):
        tfaudit.audit("resnet", digits, **arguments)


def test_an_interrupted_folder_of_an_earlier_release_goes_to_the_command_that_began_it(tmp_path):
    old = fill(tmp_path / "data-0123abcd", identity(Settings()))
    with contextlib.closing(Store(old, identity(Settings()))) as store:
        store.set_note("calibration", [10, 4])
    asked = Settings(trials=10), Settings(trials=10, claimed_epsilon=5.0), Settings()
    found = [folders.find(tmp_path / "data", [identity(settings)]) == old for settings in asked]
    assert found == [True, True, False]
