"""Against the real TF Privacy 0.9, in its own environment."""

import functools

import faulty
import keras
import numpy as np
import pytest
from scipy import stats

import tfaudit
from tfaudit.audits.settings import resolve_trainer
from tfaudit.mechanism.neighbours import Change
from tfaudit.tasks.classification import Classification
from tfaudit.trials import jobs
from tfaudit.trials.backends import user
from tfaudit.trials.backends.blanks import masked_loss
from tfaudit.trials.pools import local

pytestmark = pytest.mark.slow

SEEN = {
    "dp_model": {"shared layers", "batch normalization"},
    "keras_optimizer": {"overflow", "batch normalization"},
    "vectorized_optimizer": {"overflow", "batch normalization"},
}


@pytest.mark.parametrize("name", SEEN)
def test_the_checker_confirms_clipping_and_noise_and_finds_the_known_faults(
    tf_privacy_python, name
):
    outcome = tfaudit.check_trainer(f"tf_privacy:{name}", python=tf_privacy_python)
    assert {finding.probe for finding in outcome.findings} == {"sampler", *SEEN[name]}
    assert {"clipping", "noise scale"} < {
        line.probe for line in outcome.measurements if line.status == "ok"
    }


@pytest.mark.parametrize("name", SEEN)
def test_without_noise_the_update_is_the_same(tf_privacy_python, digits, name):
    build = tfaudit.model_builder("fnn", (8, 8, 1), 2)
    keras.utils.set_random_seed(0)
    model, x, y = build(), digits.x[:50], digits.y[:50]
    start = model.get_weights()
    config = tfaudit.DPConfig(2.5, 0.0, 50, 1, 0.5, "shuffle", records=50)
    setup = jobs.TrainingSetup(
        x, y, Classification(2), build, start, trainer=resolve_trainer(f"tf_privacy:{name}", None)
    )
    everything = jobs.Query(x[:1], coordinates=np.arange(model.count_params()))
    arm = jobs.Arm("", config, jobs.Start(), Change.none(x), everything)
    pool = local.Workers(functools.partial(user.UserTrials, setup), 1, tf_privacy_python)
    [(_, done)] = pool.run([jobs.Job(arm, (0,), (0,))])
    pool.close()

    faulty.own_fit(model, masked_loss(setup.task), x, y, config)
    ours = np.concatenate(
        [(after - before).ravel() for before, after in zip(start, model.get_weights(), strict=True)]
    )
    assert np.abs(ours).max() > 1e-2
    np.testing.assert_allclose(ours, done.observations[0].weight_changes, atol=1e-6)


def test_a_paired_audit_agrees_with_the_built_in_engine(tf_privacy_python, quick_audit):
    settings = {"sampling": "shuffle", "noise": 1.0, "poison_size": 4, "calibration_trials": 4}
    settings |= {"poison": tfaudit.ClipBKD(tune=False), "access": "outputs", "stop_early": False}
    theirs = quick_audit(trainer="tf_privacy:dp_model", python=tf_privacy_python, **settings)
    ours = quick_audit(trials=500, **settings)
    assert np.mean(ours.scores_with) - np.mean(ours.scores_without) > 2 * np.std(ours.scores_with)
    # Their noise is not seeded, so the level is one that a correct library will never reach.
    assert stats.ks_2samp(ours.scores_with, theirs.scores_with).pvalue > 1e-6
    assert stats.ks_2samp(ours.scores_without, theirs.scores_without).pvalue > 1e-6
