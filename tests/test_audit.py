"""Audits with the built-in engine, through `tfaudit.audit`."""

import json
import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfaudit
from tfaudit import SettingError


def net(*last, hidden=None):
    def build():
        return keras.Sequential(
            [
                keras.Input((8, 8, 1)),
                keras.layers.Flatten(),
                *(hidden or list)(),
                keras.layers.Dense(*last),
            ]
        )

    return build


@pytest.mark.slow
def test_the_same_seed_gives_the_same_result_and_another_seed_another(quick_audit):
    first, again, other = (quick_audit("fnn", init="known", seed=seed) for seed in (1, 1, 2))
    assert (first.scores_with, first.epsilon_lower) == (again.scores_with, again.epsilon_lower)
    assert not set(first.scores_with) & set(other.scores_with)
    assert 0 < first.epsilon_lower < first.epsilon_upper
    assert first.verdict == "inconclusive"  # So little noise allows nearly as much as none does.


@pytest.mark.slow
def test_without_noise_the_bound_is_the_ceiling_and_a_claim_is_violated(quick_audit):
    settings = {"poison_size": 1, "claimed_epsilon": 1.0, "stop_early": False}
    result = quick_audit(noise=0, sampling="shuffle", **settings)
    perfect = tfaudit.epsilon_lower_bound(np.ones(30), np.zeros(30), threshold=0.5)
    assert result.epsilon_lower == result.epsilon_ceiling == pytest.approx(perfect, rel=0.1)
    assert (result.verdict, result.epsilon_upper) == ("violation", math.inf)
    assert "at its ceiling" in " ".join(str(result).split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("lr", {"poison": tfaudit.Backdoor(), "poison_size": 8, "noise": 0.1}),
        (
            "lr",
            {"neighbours": "replace", "access": "outputs", "poison": tfaudit.ClipBKD(tune=False)},
        ),
        (
            "lr",
            {"poison": tfaudit.ClipBKD(valid_range=(0, 1)), "init": "random", "init_scale": 0.01},
        ),
        ("cnn", {"neighbours": "flip", "poison": tfaudit.ClipBKD(tune=False), "noise": 0.1}),
        (net(2, "softmax"), {"init": "crafted"}),
        (net(1, "sigmoid"), {}),
        (net(1), {"neighbours": "flip"}),
        (net(10), {}),
        (net(2, hidden=lambda: [keras.layers.Dense(40, "tanh", trainable=False)]), {}),
    ],
)
def test_each_kind_of_audit_finds_something_and_no_more_than_is_there(quick_audit, model, settings):
    result = quick_audit(model, **settings)
    assert 0 < result.epsilon_lower <= min(result.epsilon_upper, result.epsilon_ceiling)
    assert result.accuracy > 0.45


@pytest.mark.slow
def test_a_crafted_start_gives_the_signal_of_an_ideal_poison(quick_audit):
    options = {
        "init": "crafted",
        "neighbours": "flip",
        "poison": tfaudit.ClipBKD(tune=False),
        "poison_size": 1,
    }
    result = quick_audit("fnn", 0.6, "shuffle", trials=300, calibration_trials=100, **options)
    with_, without = np.array(result.scores_with), np.array(result.scores_without)
    ideal = 2 * 3 / (0.6 * math.sqrt(12))
    assert (with_.mean() - without.mean()) / np.sqrt(
        (with_.var() + without.var()) / 2
    ) == pytest.approx(ideal, rel=0.12)


@pytest.mark.slow
def test_a_poison_and_a_score_of_ones_own(quick_audit):
    record = np.zeros((8, 8, 1))
    record[0, 0] = 5
    own = tfaudit.Poison(record, 1, score=lambda logits: logits[0, 1] - logits[0, 0])
    assert quick_audit(poison=own).epsilon_lower > 0
    assert quick_audit(poison=tfaudit.Poison(record, 0)).epsilon_lower > 0
    with pytest.raises(SettingError, match="one number"):
        quick_audit(poison=tfaudit.Poison(record, 1, score=lambda logits: logits))


@pytest.mark.slow
@pytest.mark.parametrize("neighbours", ["add", "flip"])
def test_gradient_canaries_come_close_to_the_claim_in_one_run(digits, neighbours):
    config = tfaudit.calibrate_noise(
        tfaudit.DPConfig(batch_size=200, epochs=4, records=200), 4, neighbours=neighbours
    )
    build = net(2, hidden=lambda: [keras.layers.Dense(800, "relu")])
    options = {
        "poison": tfaudit.GradientCanaries(),
        "init": "crafted",
        "neighbours": neighbours,
        "alpha": 0.01,
    }
    result = tfaudit.audit(build, digits.x, digits.y, config, **options)
    figures = result.curve_based
    assert result.models_trained == 1
    assert (
        1
        < result.epsilon_lower
        < figures["epsilon_gaussian_curve"]
        < 3.6
        < figures["epsilon_independent_noise"]
        < 4
    )


@pytest.mark.slow
@pytest.mark.parametrize("neighbours", ["add", "replace", "flip"])
def test_input_canaries_find_a_leak_in_one_run(neighbours):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 600)), rng.integers(2, size=400)
    build, config = tfaudit.model_builder("lr", (600,), 2), tfaudit.DPConfig(1.0, 0.1, 100, 3)
    result = tfaudit.audit(
        build,
        x,
        y,
        config,
        poison=tfaudit.InputCanaries(150),
        neighbours=neighbours,
        claimed_epsilon=1,
    )
    assert result.verdict == "violation"


@pytest.mark.slow
def test_membership_sees_an_overfitted_model_and_not_a_private_one():
    rng = np.random.default_rng(0)
    x, y, build = (
        rng.normal(size=(200, 300)),
        rng.integers(2, size=200),
        tfaudit.model_builder("lr", (300,), 2),
    )
    results = [
        tfaudit.audit(
            build, x, y, tfaudit.DPConfig(1.0, noise, 50, 30, 1.0), poison=tfaudit.Membership()
        )
        for noise in (0, 300)
    ]
    assert results[0].epsilon_lower > 0.5 > 0.1 > results[1].epsilon_lower
    assert results[0].evidence["guesses"] == 10 * 100


@pytest.mark.slow
def test_labels_may_be_strings_one_hot_or_have_gaps_and_data_a_dataset(digits):
    build, config = tfaudit.model_builder("lr", (8, 8, 1), 2), tfaudit.DPConfig(1.0, 1.0, 50, 1)
    forms = [
        (digits.x, digits.y),
        (digits.x, np.array(["eight", "three"])[digits.y]),
        (digits.x, np.eye(2)[digits.y]),
        (digits.x.astype(float), 7 * digits.y + 3),
        (tf.data.Dataset.from_tensor_slices((digits.x, digits.y)).batch(7), None),
    ]
    scores = [
        tfaudit.audit(build, x, y, config, trials=3, poison_size=1).scores_with for x, y in forms
    ]
    assert scores == scores[:1] * 5


@pytest.mark.slow
def test_an_audit_leaves_layers_that_the_caller_holds_as_they_were(quick_audit):
    model = net(2)()
    before = model.get_weights()
    quick_audit(lambda: model)
    np.testing.assert_array_equal(model.get_weights()[0], before[0])


@pytest.mark.slow
def test_a_time_budget_counts_what_fits_and_costs_no_alpha(quick_audit):
    timed, plain = quick_audit(time_budget=600), quick_audit()
    assert (timed.evidence["trials_with"], timed.scores_with) == (30, plain.scores_with)
    assert timed.epsilon_lower == plain.epsilon_lower > 0
    with pytest.raises(SettingError, match="time_budget ran out"):
        quick_audit(time_budget=1e-3)


@pytest.mark.slow
def test_a_time_budget_alone_announces_no_number_of_trials(digits, capsys):
    """The claim is false, so that the audit ends long before its time."""
    settings = {"noise_multiplier": 0, "epochs": 1, "claimed_epsilon": 0.1, "workers": 0}
    result = tfaudit.audit("lr", digits, time_budget=90, progress=True, **settings)
    assert (result.verdict, result.scrutiny.stopped) == ("violation", "refuted")
    assert "As many models as fit" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_equals_its_single_audits_and_loads_again(digits, quick_audit, tmp_path):
    configs = [tfaudit.DPConfig(1.0, noise, 50, 3) for noise in (0.5, 0)]
    options = {"trials": 30, "calibration_trials": 10, "poison_size": 2, "output_dir": tmp_path}
    sweep = tfaudit.sweep(
        tfaudit.model_builder("lr", (8, 8, 1), 2),
        digits.x,
        digits.y,
        configs,
        inits=["fixed", "known"],
        **options,
    )
    assert [r.settings["init"] for r in sweep.results] == ["fixed", "known"] * 2
    assert sweep.results[1].scores_with == quick_audit(init="known").scores_with
    assert str(tfaudit.load_result(tmp_path)) == str(sweep)
    assert json.loads((tmp_path / "result.json").read_text())["results"][2]["epsilon_upper"] is None
    assert len(list(tmp_path.glob("*/report.html"))) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trails": 5}, "Did you mean 'trials'"),
        ({"trials": 10**7}, "from 1 to 1,000,000"),
        ({"poison_size": 150}, "at most half"),
        ({"neighbours": "swap"}, "add, replace, flip"),
        ({"poison": tfaudit.ClipBKD}, "must be an attack"),
        ({"poison": tfaudit.Backdoor(label="cat")}, "Unknown label"),
        ({"python": "python3"}, "no trainer"),
        ({"model": lambda: 3}, "not a Keras model"),
        (
            {"model": tfaudit.model_builder("lr", (5,), 2)},
            r"does not take records of shape \(8, 8, 1\)",
        ),
        (
            {"model": net(2, hidden=lambda: [keras.layers.BatchNormalization()])},
            "BatchNormalization",
        ),
        ({"poison": tfaudit.GradientCanaries(10**6)}, "room for 130 canaries"),
    ],
)
def test_bad_settings_are_named(quick_audit, settings, message):
    with pytest.raises(SettingError, match=message):
        quick_audit(**settings)
