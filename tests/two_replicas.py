"""Tests on two replicas. test_private_step.py runs them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from oracles import assert_close, flat, linear, minus_output, private
from test_private_step import Case

import tfaudit

CPU = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(CPU, [tf.config.LogicalDeviceConfiguration()] * 2)
TWO, ONE = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), tf.distribute.get_strategy()
OPTIONS = [
    {"clipnorm": 0.05},
    {"global_clipnorm": 0.1},
    {"clipvalue": 0.01},
    {"weight_decay": 0.1, "momentum": 0.9, "nesterov": True},
    {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
    {"gradient_accumulation_steps": 2},
]


@pytest.mark.parametrize("at", range(3))
def test_the_update_equals_a_loop_under_every_option(at):
    options = OPTIONS[at] | OPTIONS[at + 3]
    with TWO.scope():
        case = Case(1 + at)  # Between them, these have every twist.
        factors = case.factors()
        found = case.stepper(keras.optimizers.SGD(0.1, **options))(case.x, case.y, steps=2)
        case.assert_bounded(case.stepper(keras.optimizers.SGD(1.0)))
    expected = case.plain_update(keras.optimizers.SGD(0.1, **options), factors, steps=2)
    assert_close(found, expected, 2e-3)


@pytest.mark.parametrize("options", [{}, *OPTIONS], ids=str)
def test_fit_gives_the_optimizer_the_noisy_total_of_one_device(options):
    found = []
    for strategy in (TWO, ONE):
        with strategy.scope():
            inner = keras.optimizers.SGD(1.0, **options)
            wrapped = private(linear(10_000), minus_output, 0.3, 2.0, inner, seed=0)
        wrapped.fit(np.eye(7, 10_000), np.zeros(7), batch_size=7, epochs=4, verbose=0)
        found.append(flat(wrapped))
    assert_close(*found, 1e-5)
    assert options or found[0][7:].std() == pytest.approx(2 * 2.0 * 0.3 / 7, rel=0.03)


@pytest.mark.parametrize("loss", ["mse", keras.losses.MeanSquaredError()])
def test_a_gradient_shorter_than_the_clip_is_not_halved(loss):
    with TWO.scope():
        wrapped = private(linear(1), loss, clip=100.0)
    wrapped.fit(np.ones((4, 1)), np.ones(4), batch_size=4, verbose=0)
    assert flat(wrapped) == pytest.approx([2.0])


def noise_of_a_step(model, optimizer):
    def on_replica():
        tfaudit.private_step(model, optimizer, model, (tf.zeros((2, 10_000)),), batch_size=1)

    tf.function(lambda: TWO.run(on_replica))()
    return flat(model).std()


@pytest.mark.parametrize("where", ["inside", "wrapper outside"])
def test_a_loop_of_ones_own_adds_the_whole_noise(where):
    with TWO.scope():
        model, inner = linear(10_000), keras.optimizers.SGD(1.0)
        optimizer = tfaudit.DPOptimizer(inner, 1.0, 1.0, seed=0)
    if where == "wrapper outside":
        optimizer = tfaudit.DPOptimizer(inner, 1.0, 1.0, seed=0)
    with TWO.scope():
        optimizer.build(model.trainable_variables)
    assert noise_of_a_step(model, optimizer) == pytest.approx(1, rel=0.03)


def test_an_optimizer_from_outside_the_scope_is_refused():
    with TWO.scope():
        model = linear(10_000)
    with pytest.raises(tfaudit.SettingError, match="optimizer was made outside"):
        noise_of_a_step(model, tfaudit.DPOptimizer("sgd", 1.0, 1.0))
    assert not flat(model).any()
