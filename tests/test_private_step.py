"""The private step equals a plain loop, and no record moves it by more than C."""

import functools
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from architectures import random_architecture
from keras import layers
from oracles import assert_close, flat

import tfaudit

pytestmark = pytest.mark.slow

RECORDS, CLIP = 5, 0.7


class Random(layers.Layer):
    """Multiplies by random factors. They can be read off `probe`, and given to the plain loop."""

    def __init__(self, source):
        super().__init__()
        self.source, self.given = source, None

    def build(self, shape):
        self.probe = self.add_weight(shape=(RECORDS, *shape[1:]), initializer="zeros")

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        if self.given is not None:
            return x * self.given
        factors = self.source(keras.ops.ones_like(x))
        if self.reads:
            self.add_loss(-keras.ops.sum(self.probe[self.reads[0]] * factors))
        return x * factors

    reads = ()


class Compiled(layers.Layer):
    """A tf.function around a layer, which may be another such."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def build(self, shape):
        self.inner.build(shape)

    def compute_output_shape(self, shape):
        return self.inner.compute_output_shape(shape)

    @tf.function
    def call(self, x):
        return self.inner(x)


class Cancelling(layers.Layer):
    """A Dense layer on pairs of positions that nearly cancel."""

    def build(self, shape):
        self.dense = layers.Dense(24, use_bias=False)
        self.dense.build((None, 2, int(np.prod(shape[1:]))))

    def call(self, x):
        x = keras.ops.reshape(keras.ops.tanh(x), (-1, 1, int(np.prod(x.shape[1:]))))
        both = self.dense(keras.ops.concatenate([x + 100, 100 - x], 1))
        return both[:, 0] - both[:, 1]


TWISTS = {
    "seeded": lambda: [Random(functools.partial(layers.Dropout(0.3, seed=1), training=True))],
    "unseeded": lambda: [Random(lambda ones: ones + keras.random.normal(ones.shape) / 3)],
    "nested": lambda: [Compiled(Compiled(layers.Dense(3, "tanh")))],
    "second order": list,
    "cancelling": lambda: [Cancelling()],
}


class Case:
    """A random model with one twist for certain, and each of the others by chance."""

    def __init__(self, seed):
        drawn = np.random.default_rng(seed).random(len(TWISTS)) < 0.3
        self.twists = [
            name for at, name in enumerate(TWISTS) if drawn[at] or at == seed % len(TWISTS)
        ]
        extra = [layer for name in self.twists for layer in TWISTS[name]()]
        self.model, self.x, self.y = random_architecture(seed, extra)
        self.random = [layer for layer in extra if isinstance(layer, Random)]
        self.strategy, self.before = tf.distribute.get_strategy(), self.model.get_weights()

    def loss(self, x, y, _=None):
        if "second order" not in self.twists:
            return keras.losses.mean_squared_error(y, self.model(x, training=True))
        with tf.GradientTape() as tape:
            x = tf.cast(x, tf.float32) if x.dtype.is_floating else x
            shift = tf.zeros(x.shape if x.dtype.is_floating else y.shape)
            tape.watch(shift)
            if x.dtype.is_floating:
                outputs = self.model(x + shift, training=True)
            else:  # Tokens have no gradient.
                outputs = tf.tanh(self.model(x, training=True) + shift)
            error = keras.losses.mean_squared_error(y, outputs)
        return error + tf.reduce_sum(tape.gradient(error, shift) ** 2)

    def stepper(self, inner, clip=CLIP, loss=None):
        """A function that takes the first step of a seeded optimizer, and returns the update."""
        optimizer = tfaudit.DPOptimizer(inner, clip, 0.0, seed=0)
        optimizer.build(self.model.trainable_variables)
        replicas = self.strategy.num_replicas_in_sync

        def on_replica(*batch):
            own = tf.distribute.get_replica_context().replica_id_in_sync_group
            batch = tuple(part[own::replicas] for part in batch)
            tfaudit.private_step(self.model, optimizer, loss or self.loss, batch, batch_size=1)

        specs = [tf.TensorSpec((None, *part.shape[1:]), part.dtype) for part in (self.x, self.y)]

        @tf.function(input_signature=specs)
        def step(x, y):
            self.strategy.run(on_replica, (x, y, tf.range(tf.shape(x)[0])))

        def update(x, y, steps=1):
            self.model.set_weights(self.before)
            start = flat(self.model)
            for _ in range(steps):
                optimizer.randomness.loop_steps.assign(0)
                step(x, y)
            return start - flat(self.model)

        return update

    def factors(self):
        """What each random layer draws for each record in that step."""

        def read(x, y, row):
            for layer in self.random:
                layer.reads = (row[0],)
            outputs = self.model(x, training=True)
            for layer in self.random:
                layer.reads = ()
            return 0 * outputs

        if self.random:
            self.stepper(keras.optimizers.SGD(1.0), 1e9, read)(self.x, self.y)
        found = [layer.probe.numpy() for layer in self.random]
        assert all(len({row.tobytes() for row in drawn}) == RECORDS for drawn in found)
        return found

    def plain_update(self, optimizer, factors, steps=1):
        """One tape for each example, and the optimizer on their clipped sum."""
        self.model.set_weights(self.before)
        start, variables = flat(self.model), self.model.trainable_variables
        copies = [keras.Variable(variable.numpy()) for variable in variables]
        for _ in range(steps):
            totals = [np.zeros(variable.shape) for variable in variables]
            for row in range(RECORDS):
                for layer, drawn in zip(self.random, factors, strict=True):
                    layer.given = drawn[row]
                with tf.GradientTape() as tape:
                    value = self.loss(
                        *(tf.constant(part[row : row + 1]) for part in (self.x, self.y))
                    )
                parts = tape.gradient(
                    value, [v.value for v in variables], unconnected_gradients="zero"
                )
                parts = [np.asarray(tf.convert_to_tensor(part), float) for part in parts]
                scale = min(1, CLIP / np.linalg.norm([np.linalg.norm(part) for part in parts]))
                totals = [total + scale * part for total, part in zip(totals, parts, strict=True)]
            optimizer.apply([tf.constant(total, tf.float32) for total in totals], copies)
            for variable, copy in zip(variables, copies, strict=True):
                variable.assign(copy.numpy())
        for layer in self.random:
            layer.given = None
        return start - flat(self.model)

    def assert_bounded(self, update):
        base, moves = update(self.x[:-1], self.y[:-1]), []
        for scale in (1, 1e3, 1e12, 1e30, np.nan):
            x, y = self.x.copy(), self.y.copy()
            (x if x.dtype.kind == "f" else y)[-1] *= scale
            moves.append(np.linalg.norm(update(x, y) - base))
        assert 0.1 < max(moves) <= CLIP * (1 + 1e-4)
        assert moves[-1] < 1e-4


@pytest.mark.parametrize("seed", range(15))
def test_the_update_equals_a_loop_and_no_record_moves_it_by_more_than_the_clip(seed):
    case = Case(seed)
    expected = case.plain_update(keras.optimizers.SGD(1.0), case.factors())
    update = case.stepper(keras.optimizers.SGD(1.0))
    assert_close(update(case.x, case.y), expected, 1e-3)
    case.assert_bounded(update)


def test_two_replicas(request):
    """TensorFlow splits a CPU only before its first use, so these run in a process of their own."""
    tests = request.path.with_name("two_replicas.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", tests], check=True)
