"""No trainer is blamed for the blanks that stand for absent records."""

import functools
import gc

import faulty
import keras
import numpy as np
import pytest
import tensorflow as tf

import tfaudit
from tfaudit.mechanism.neighbours import Change
from tfaudit.tasks.classification import Classification
from tfaudit.trials.backends.blanks import masked_loss
from tfaudit.trials.backends.user import UserTrials
from tfaudit.trials.jobs import Arm, Job, Query, Start, TrainingSetup

X = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
Y = np.arange(40, dtype="int32") % 2
BUILD = tfaudit.model_builder("lr", (4,), 2)
SPARSE = tf.nn.sparse_softmax_cross_entropy_with_logits
DENSE = tf.nn.softmax_cross_entropy_with_logits


def dp_sgd(model, given, x, y, config, value=None, optimizer=keras.optimizers.SGD, xla=False):
    """Full-batch DP-SGD on `value(given, labels, logits, kernel)`."""
    variables, optimizer = model.trainable_variables, optimizer(config.learning_rate)
    value = value or (lambda given, labels, logits, _: given(labels, logits))

    @tf.function(jit_compile=xla, autograph=False)
    def per_example():
        with tf.GradientTape() as tape:
            values = value(given, tf.constant(y), model(x), variables[0])
        parts = tape.jacobian(values, [variable.value for variable in variables])
        return tf.concat([tf.reshape(part, [len(x), -1]) for part in parts], 1)

    rows, clip = per_example().numpy().astype(float), config.l2_norm_clip
    rows *= clip / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), clip)
    noise = np.random.default_rng(config.seed).normal(0, config.noise_multiplier * clip, 10)
    kernel, bias = np.split((rows.sum(0) + noise).astype("float32") / config.batch_size, [8])
    optimizer.apply([tf.constant(kernel.reshape(4, 2)), tf.constant(bias)], variables)


def with_value(value, **options):
    return functools.partial(dp_sgd, value=value, **options)


def trial_with_blanks(trainer):
    keras.utils.set_random_seed(0)
    setup = TrainingSetup(X, Y, Classification(2), BUILD, BUILD().get_weights(), trainer=trainer)
    change = Change(np.arange(2), X[:2], Y[:2]).blanked()
    arm = Arm("", tfaudit.DPConfig(1.0, 1.0, 40, 1, records=40), Start(), change, Query(X[:1]))
    try:
        return UserTrials(setup)(Job(arm, (0,), (0,))).observations[0]
    finally:
        gc.unfreeze()


def by_index(model, loss, x, y, config, **options):
    dp_sgd(model, loss, x, np.eye(2)[y].argmax(1), config, **options)


def hard_coded(model, loss, x, y, config):
    own = functools.partial(keras.losses.sparse_categorical_crossentropy, from_logits=True)
    by_index(model, own, x, y, tfaudit.DPConfig(1.0, 0.3, 40, seed=config.seed))


TOLD = {
    "own loss under XLA": with_value(lambda _, y, z, w: SPARSE(y, z), xla=True),
    "one-hot": with_value(lambda _, y, z, w: DENSE(tf.one_hot(y, 2), z)),
    "np.eye": by_index,
    "np.eye and Adam": functools.partial(by_index, optimizer=keras.optimizers.Adam),
    "smoothing": with_value(lambda loss, y, z, w: loss(y, z) + 0.1 * DENSE(0 * z + [0.3, 0.7], z)),
    "a penalty": with_value(lambda loss, y, z, w: loss(y, z) + 0.01 * tf.reduce_sum(w * w)),
    "settings of its own": hard_coded,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TOLD)
def test_a_trainer_in_which_blanks_count_is_told_what_to_use(name):
    with pytest.raises(tfaudit.TrainerError, match=r"label -1.*neighbours=replace"):
        trial_with_blanks(TOLD[name])


def test_an_error_on_the_blanks_label_comes_with_the_contract():
    with pytest.raises(RuntimeError, match=r"label -1.*neighbours=replace") as caught:
        trial_with_blanks(with_value(lambda _, y, z, w: SPARSE(y, z)))
    assert isinstance(caught.value.__cause__, tf.errors.InvalidArgumentError)


def test_so_does_an_error_that_tfaudit_raises_inside_the_trainer():
    def train(model, loss, x, y, config):
        if y.min() < 0:
            raise tfaudit.SettingError("Labels must count from 0.")

    with pytest.raises(RuntimeError, match=r"label -1.*neighbours=replace"):
        trial_with_blanks(train)


def refuses_faint_noise(model, loss, x, y, config):
    if config.noise_multiplier < 0.1:
        raise tfaudit.SettingError("No budget allows that.")
    dp_sgd(model, loss, x, y, config)


def filters(model, loss, x, y, config):
    dp_sgd(model, loss, x[y >= 0], y[y >= 0], config)


def wrong_noise(model, loss, x, y, config):
    dp_sgd(model, loss, x, y, config, optimizer=keras.optimizers.AdamW)
    model.weights[1].assign_add(np.random.default_rng(config.seed).normal(size=2))


AUDITED = {
    "the given loss": dp_sgd,
    "our own fit": faulty.own_fit,
    "a filter": filters,
    "a refusal of faint noise": refuses_faint_noise,
    "own masked loss": with_value(
        lambda _, y, z, w: SPARSE(tf.maximum(y, 0), z) * tf.cast(y >= 0, tf.float32)
    ),
    "class weights": with_value(lambda loss, y, z, w: loss(y, z) * tf.gather([1.0, 9.0], y % 2)),
    "AdamW": functools.partial(dp_sgd, optimizer=keras.optimizers.AdamW),
    "Lion": functools.partial(dp_sgd, optimizer=keras.optimizers.Lion),
    "noise of its own": wrong_noise,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AUDITED)
def test_a_trainer_in_which_blanks_add_nothing_is_audited(name):
    assert np.isfinite(trial_with_blanks(AUDITED[name]).logits).all()


def test_nan_that_a_real_record_causes_stays_evidence():
    trainer = with_value(lambda loss, y, z, w: loss(y, z) * tf.where(y == 1, np.nan, 1.0))
    assert np.isnan(trial_with_blanks(trainer).logits).all()


def test_compile_takes_the_same_step_with_the_given_loss_as_with_a_keras_one():
    start, ends = BUILD().get_weights(), []
    for loss in (masked_loss(Classification(2)), keras.losses.SparseCategoricalCrossentropy(True)):
        model = BUILD()
        model.set_weights(start)
        model.compile(keras.optimizers.SGD(1.0), loss)
        model.fit(X, Y, batch_size=40, verbose=0)
        ends.append(model.get_weights()[0])
    np.testing.assert_allclose(*ends, atol=1e-6)
