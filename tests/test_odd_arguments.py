"""Arguments that are unusual but ordinary give the right answer, or are refused by name."""

import sys

import keras
import numpy as np
import pytest

import tfaudit
from tfaudit import SettingError
from tfaudit.trials.functions import FileFunction

SCORES = np.random.default_rng(0).normal(size=100).astype(np.float32)


@pytest.mark.parametrize("gaps", [[None] * 50 + [0.0] * 50, np.ma.masked_greater(SCORES, 0)])
def test_a_missing_score_is_no_hit(gaps):
    with pytest.raises(SettingError, match="scores_with has missing values"):
        tfaudit.audit_scores(gaps, SCORES, claimed_epsilon=1)


def test_numpy_numbers_are_numbers(tmp_path):
    numbers = {"threshold": SCORES[0], "group_size": np.int64(2), "claimed_epsilon": np.float32(1)}
    result = tfaudit.audit_scores(SCORES + 1, SCORES, output_dir=tmp_path, **numbers)
    assert str(tfaudit.load_result(tmp_path)) == str(result)
    assert tfaudit.DPConfig(batch_size=50, epochs=np.int16(500), records=10_000).steps == 100_000
    with pytest.raises(SettingError, match="threshold must be a number"):
        tfaudit.audit_scores(SCORES, SCORES, threshold="1")


def test_a_start_of_constants_is_not_reported_as_random(quick_audit):
    def build():
        dense = keras.layers.Dense(2, kernel_initializer="zeros")
        return keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), dense])

    with pytest.raises(SettingError, match="no random start"):
        quick_audit(build, init="random")


@pytest.mark.parametrize("x", ["text", np.full((8, 8, 1), np.nan)])
def test_a_poison_that_no_model_can_be_tested_on_is_refused(quick_audit, x):
    with pytest.raises(SettingError, match="poison"):
        quick_audit(poison=tfaudit.Poison(x, 0))


def test_a_trainer_imports_the_file_beside_it(tmp_path, monkeypatch):
    for folder in ("here", "project"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "its_helpers.py").write_text(f"PLACE = {folder!r}")
    file = tmp_path / "project/train.py"
    file.write_text("import its_helpers\ndef train(): return its_helpers.PLACE")
    monkeypatch.syspath_prepend(tmp_path / "here")
    assert FileFunction.parse(f"{file}:train")() == "project"
    del sys.modules["its_helpers"]
