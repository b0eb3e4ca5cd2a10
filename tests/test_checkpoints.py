"""access=checkpoints: what the steps add to a score, and that watching changes no training."""

import dataclasses

import keras
import numpy as np
import pytest
from scipy import signal

import tfaudit
from tfaudit.errors import SettingError, TrainerError
from tfaudit.mechanism import batches
from tfaudit.mechanism.neighbours import Change
from tfaudit.tasks.classification import Classification
from tfaudit.trials import likelihood
from tfaudit.trials.backends import checkpoints
from tfaudit.trials.backends.engine import Engine
from tfaudit.trials.backends.user import UserTrials
from tfaudit.trials.jobs import Arm, Deal, Job, Query, Start, StepQuery, TrainingSetup

RNG = np.random.default_rng(0)
WIDTH, CLASSES, RECORDS = 400, 4, 100
X, Y = np.zeros((RECORDS, WIDTH), "float32"), RNG.integers(CLASSES, size=RECORDS, dtype="int32")
INPUTS = RNG.normal(0, 0.4, (8, WIDTH)).astype("float32")
DEAL = Deal(np.arange(4), np.arange(4), np.arange(4))
QUERY = Query(INPUTS, candidates=True, steps=StepQuery(np.arange(8 * CLASSES)[:, None], 1))
CONFIG = tfaudit.DPConfig(1.0, 0.1, 2, 6, 0.002, records=RECORDS)
ARM = Arm("arm", CONFIG, Start(), Change.none(X), QUERY)
BUILD = tfaudit.model_builder("lr", (WIDTH,), CLASSES)


def backend(trainer=None):
    keras.utils.set_random_seed(0)
    given = X, Y, Classification(CLASSES), BUILD, BUILD().get_weights(), trainer
    return (UserTrials if trainer else Engine)(TrainingSetup(*given, candidates=INPUTS))


def trial(trains, **changes):
    return trains(Job(dataclasses.replace(ARM, **changes), (0,), (0,), (DEAL,))).observations[0]


def members_stand_out(seen):
    members = np.eye(8, CLASSES, dtype=bool)
    return seen.remainders[members].min() > seen.remainders[~members].max()


def seeded_fit(model, loss, x, y, config):
    sgd, private = keras.optimizers.SGD(config.learning_rate), tfaudit.make_private(model)
    noise = config.l2_norm_clip, config.noise_multiplier
    private.compile(tfaudit.DPOptimizer(sgd, *noise, seed=config.seed), loss)
    private.fit(x, y, config.batch_size, config.epochs, verbose=0)


def test_the_sum_and_the_remainder_make_up_the_likelihood_ratio():
    z, rate, noise = RNG.normal(size=(50, 4000)), 0.1, 0.8
    ratio = np.log(1 - rate + rate * np.exp(z / noise - 0.5 / noise**2)).sum(0)
    remainder = likelihood.remainder(z, rate, noise)
    assert np.corrcoef(z.sum(0) + remainder, ratio)[0, 1] == pytest.approx(1)
    assert abs(np.corrcoef(z.sum(0), remainder)[0, 1]) < 0.06
    assert abs(remainder.mean()) < 0.06 * remainder.std()


def test_full_batches_leave_no_remainder():
    assert likelihood.remainder(RNG.normal(size=(50, 9)), 1, 2) == pytest.approx(0, abs=1e-4)


def test_momentum_schedules_idle_steps_and_unequal_gradients_are_undone():
    z = RNG.normal(size=(400, 300))
    pushed = signal.lfilter([1], [1, -0.9], z, axis=0) * np.linspace(3, 1, 400)[:, None]
    pushed = np.insert(pushed * RNG.uniform(1, 2, 300), [5, 70], 0, axis=0)
    assert np.std(likelihood.standardised(pushed) - z) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [None, seeded_fit])
def test_watching_changes_no_weight_and_shows_the_members(trainer):
    trains = backend(trainer)
    watched, plain = trial(trains), trial(trains, query=QUERY._replace(steps=None))
    np.testing.assert_array_equal(watched.logits, plain.logits)
    assert plain.remainders is None
    assert members_stand_out(watched)


@pytest.mark.slow
def test_a_long_run_is_held_in_parts_and_an_unknown_start_stays_hidden(monkeypatch):
    engine, held, follow = backend(), [], checkpoints.Replay.logits

    def counting(replay, reels, rows):
        held.append(sum(len(reel[0]) for reel in reels) - 1)
        return follow(replay, reels, rows)

    monkeypatch.setattr(batches, "_MOST_ROWS_DRAWN", 3 * RECORDS)
    monkeypatch.setattr(checkpoints, "_FLOATS_HELD", 100 * WIDTH * CLASSES)
    monkeypatch.setattr(checkpoints.Replay, "logits", counting)
    known = trial(engine)
    assert held == [150, 150, 0]
    hidden = trial(engine, start=Start(known=False))
    assert members_stand_out(known)
    assert members_stand_out(hidden)
    assert 0 < np.abs(hidden.start_logits - known.start_logits).max() < 0.05


def test_a_model_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(checkpoints, "MOST_WEIGHTS", 1000)
    with pytest.raises(SettingError, match="at most 1,000 trainable weights"):
        trial(backend())


@pytest.mark.slow
def test_a_trainer_that_shows_no_steps_is_told_why():
    def fit_a_copy(model, loss, x, y, config):
        seeded_fit(copy := BUILD(), loss, x, y, config)
        model.set_weights(copy.get_weights())

    with pytest.raises(TrainerError, match=r"showed none.*make_private"):
        trial(backend(fit_a_copy))


def test_other_attacks_and_array_trainers_refuse(digits):
    with pytest.raises(SettingError, match="Only the pool reads checkpoints"):
        tfaudit.audit("lr", digits, poison=tfaudit.ClipBKD(), access="checkpoints", batch_size=50)
    with pytest.raises(SettingError, match="takes arrays shows no checkpoints"):
        tfaudit.audit(
            None, digits, trainer=lambda x, y, config: None, access="checkpoints", batch_size=50
        )


@pytest.mark.slow
def test_a_whole_audit_gains_from_the_steps():
    """Rare steps with little noise are plain to see in the checkpoints, and lost in their sum."""
    x, y = np.tile(X, (10, 1)), np.tile(Y, 10)
    x[:, 0] = 2 * y - 3
    config = tfaudit.DPConfig(1.0, 0.3, 10, 2, 0.01)
    pool = tfaudit.CanaryPool(count=20)
    final, steps = (
        tfaudit.audit(BUILD, x, y, config, poison=pool, access=access, trials=30, workers=0)
        for access in ("weights", "checkpoints")
    )
    assert final.epsilon_lower + 1 < steps.epsilon_lower < steps.epsilon_upper
