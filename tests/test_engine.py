"""The trial engine: the step of `fit`, independent trials, and one XLA program."""

import dataclasses
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from oracles import assert_close, clipped_sum_by_loop, flat, linear

import tfaudit
from tfaudit.dp import devices, loop, updates
from tfaudit.dp.step import Mechanism, PrivateStep
from tfaudit.mechanism import batches
from tfaudit.mechanism.neighbours import Change
from tfaudit.tasks.classification import Classification
from tfaudit.trials.backends.engine import Engine
from tfaudit.trials.jobs import Arm, Job, Query, Start, TrainingSetup

RNG = np.random.default_rng(0)
X, Y = (
    (RNG.integers(256, size=(40, 8, 8, 1)) / 255).astype("float32"),
    RNG.integers(3, size=40, dtype="int32"),
)
CHANGE = Change(
    np.array([3, 7]),
    RNG.normal(size=(2, 8, 8, 1)).astype("float32"),
    np.array([2, 0]),
    np.array([False, True]),
)
ARM = Arm("arm", tfaudit.DPConfig(0.5, 0.0, 10, 2, 0.3, records=40), Start(), CHANGE, Query(X[:2]))


def engine_and_model(kind="fnn", x=X, **options):
    keras.utils.set_random_seed(0)
    build = tfaudit.model_builder(kind, x.shape[1:], 3)
    model = build()
    return Engine(
        TrainingSetup(x, Y, Classification(3), build, model.get_weights()), **options
    ), model


def with_config(**changes):
    return dataclasses.replace(ARM, config=dataclasses.replace(ARM.config, **changes))


def finals(engine, arm, runs):
    """Without the step count and the rate, which are all that plain SGD keeps."""
    return np.array(
        [np.concatenate([w.ravel() for w in state[:-2]]) for state in engine.train(arm, runs)]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "xla", "sampling"),
    [
        ("fnn", True, "poisson"),
        ("fnn", False, "shuffle"),
        ("cnn", False, "poisson"),
        ("cnn", True, "shuffle"),
    ],
)
def test_a_whole_run_equals_a_plain_loop_alone_and_stacked(kind, xla, sampling):
    (engine, model), arm = engine_and_model(kind, xla=xla), with_config(sampling=sampling)
    runs = [engine.draw_run(arm, np.random.default_rng(seed)) for seed in range(2)]
    x, y, start = X.copy(), Y.copy(), flat(model)
    x[CHANGE.slots], y[CHANGE.slots] = CHANGE.x, [2, -1]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for rows in np.split(runs[1].rows, runs[1].offsets)[1:-1]:
        kept = rows[y[rows] >= 0]
        total = clipped_sum_by_loop(model, loss, x[kept], y[kept], 0.5)
        parts = np.split(total, np.cumsum([np.prod(v.shape) for v in model.trainable_variables]))
        for variable, part in zip(model.trainable_variables, parts, strict=False):
            variable.assign_sub(0.3 / 10 * part.reshape(variable.shape))
    assert_close(finals(engine, arm, runs[1:])[0] - start, flat(model) - start, 1e-3)
    assert_close(finals(engine, arm, runs)[1] - start, flat(model) - start, 1e-3)


OPTIMIZERS = {
    "momentum": lambda: keras.optimizers.SGD(0.1, 0.9, nesterov=True, global_clipnorm=0.1),
    "adamw": lambda: keras.optimizers.AdamW(
        keras.optimizers.schedules.CosineDecay(0.0, 4, warmup_target=0.01, warmup_steps=2), 0.5
    ),
    "nadam": lambda: keras.optimizers.Nadam(0.01),
    "averaged": lambda: keras.optimizers.RMSprop(
        0.01,
        use_ema=True,
        ema_momentum=0.5,
        ema_overwrite_frequency=3,
        gradient_accumulation_steps=2,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_gives_the_weights_of_keras_stacked_and_across_stretches(name, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS_DRAWN", 160)

    def build():
        keras.utils.set_random_seed(0)
        dense = keras.layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(1.0))
        return keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Flatten(), dense])

    model, optimizer = build(), keras.optimizers.serialize(OPTIMIZERS[name]())
    setup = TrainingSetup(X, Y, Classification(3), build, model.get_weights(), optimizer=optimizer)
    arm = dataclasses.replace(
        with_config(l2_norm_clip=1e6, batch_size=40, epochs=8), change=CHANGE[:0]
    )
    done, start = Engine(setup, stack=2)(Job(arm, (0,), (0, 1))), model(X[:2]).numpy()
    model.compile(OPTIMIZERS[name](), keras.losses.SparseCategoricalCrossentropy(True))
    model.fit(X, Y, batch_size=40, epochs=8, verbose=0)
    assert_close(done.observations[1].logits - start, model(X[:2]).numpy() - start, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [updates.InPlace, updates.Stateless])
def test_the_loop_shows_the_weights_after_each_step(rule):
    model, optimizer = linear(1), keras.optimizers.SGD(1.0)
    optimizer.build(model.trainable_variables) if rule is updates.InPlace else None
    rule = rule(model, optimizer)
    state = [model.get_weights()[0], *rule.slots] if hasattr(rule, "slots") else []
    ones = loop.Batches(
        lambda rows: (tf.ones((1, 1)), rows >= 0), tf.zeros(3, "int32"), tf.range(4)
    )

    def observe(seen, number, weights):
        return seen + tf.one_hot(number, 3) * weights[0][0, 0]

    step, secret = PrivateStep(model, model, 1, xla=True), tf.zeros((2, 4), "uint32")
    arguments = (
        step,
        rule,
        state,
        ones,
        Mechanism.of(0.5, 0, 1),
        secret,
        (0, 3),
        observe,
        tf.zeros(3),
    )
    _, seen = tf.function(lambda: loop.train(*arguments), jit_compile=True, autograph=False)()
    np.testing.assert_allclose(seen, [-0.5, -1, -1.5], rtol=1e-6)


@pytest.mark.slow
def test_noise_and_batches_are_independent_across_sides_and_stacked_models():
    (engine, model), arm = (
        engine_and_model(x=np.zeros((40, 300), "float32")),
        with_config(noise_multiplier=3.0),
    )
    arm = dataclasses.replace(arm, change=CHANGE[:0])
    rngs = [rng for side in (0, 1) for rng in Job(arm, (0, side), (0, 1)).rngs()]
    runs = [engine.draw_run(arm, rng) for rng in rngs]
    noise = (finals(engine, arm, runs) - flat(model))[:, : 300 * 32]
    np.testing.assert_allclose(noise.std(1), 0.3 * 3 * 0.5 * np.sqrt(8) / 10, rtol=0.03)
    assert np.abs(np.corrcoef(noise) - np.eye(4)).max() < 0.04
    assert len({run.rows.tobytes() for run in runs}) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "error",
    [
        tf.errors.ResourceExhaustedError(None, None, "out of memory"),
        tf.errors.InternalError(None, None, "Failed copying: Dst tensor is not initialized."),
    ],
)
def test_a_full_device_halves_the_stack_and_changes_no_result(monkeypatch, error):
    job = Job(with_config(noise_multiplier=1.0), (0,), tuple(range(4)))
    (alone, _), (stacked, _) = engine_and_model(stack=1), engine_and_model(stack=4)
    train, sizes = stacked.train, []

    def small_device(arm, runs):
        sizes.append(len(runs))
        if len(runs) > 2:
            raise error
        return train(arm, runs)

    monkeypatch.setattr(stacked, "train", small_device)
    logits = [[seen.logits for seen in engine(job).observations] for engine in (alone, stacked)]
    assert sizes == [4, 2, 2]
    np.testing.assert_allclose(*logits, atol=1e-5)


@pytest.mark.slow
def test_a_long_run_draws_a_stretch_at_a_time_and_takes_every_step(monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS_DRAWN", 80)
    engine, model = engine_and_model(x=np.zeros((40, 300), "float32"))
    arm = with_config(noise_multiplier=3.0, epochs=5)
    arm = dataclasses.replace(arm, change=CHANGE[:0], query=Query(np.eye(300)))
    train, epochs, ends = engine.train, [], []

    def watched(arm, runs):
        epochs.append(arm.config.epochs)
        ends.append(train(arm, runs))
        return ends[-1]

    monkeypatch.setattr(engine, "train", watched)
    engine(Job(arm, (0,), (0,)))
    assert epochs == [2, 2, 1]
    noise = ends[-1][0][0] - model.get_weights()[0]
    assert noise.std() == pytest.approx(0.3 * 3 * 0.5 * np.sqrt(20) / 10, rel=0.03)


@pytest.mark.slow
def test_a_model_with_dropout_trains_where_others_would_be_stacked(monkeypatch):
    def build():
        middle = keras.layers.Flatten(), keras.layers.Dropout(0.5), keras.layers.Dense(3)
        return keras.Sequential([keras.Input(X.shape[1:]), *middle])

    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    engine = Engine(TrainingSetup(X, Y, Classification(3), build, build().get_weights()))
    logits = [seen.logits for seen in engine(Job(ARM, (0,), (0, 1))).observations]
    assert np.isfinite(logits).all() and not np.allclose(*logits)


@pytest.mark.slow
def test_a_model_that_xla_cannot_compile_trains_without_it():
    def build():
        middle = (
            keras.layers.Resizing(4, 4, "bicubic"),
            keras.layers.Flatten(),
            keras.layers.Dense(3),
        )
        return keras.Sequential([keras.Input(X.shape[1:]), *middle])

    done = Engine(TrainingSetup(X, Y, Classification(3), build, build().get_weights()))(
        Job(ARM, (0,), (0,))
    )
    assert np.isfinite(done.observations[0].logits).all() and "XLA" not in done.device


@pytest.mark.slow
def test_training_is_one_xla_program_at_full_precision_and_compiles_once():
    engine, _ = engine_and_model(xla=True)
    runs = [engine.draw_run(ARM, np.random.default_rng(seed)) for seed in range(2)]
    program = engine.program.experimental_get_compiler_ir(*engine.arguments(ARM, runs))(stage="hlo")
    assert program.count("HloModule") == 1
    assert not re.search(r"\b(infeed|outfeed|send|recv|custom-call)\(", program)
    products = [line for line in program.splitlines() if " dot(" in line]
    assert products
    assert all("operand_precision={highest,highest}" in line for line in products)
    engine.train(ARM, runs)
    traces = engine.program.experimental_get_tracing_count()
    engine.train(with_config(noise_multiplier=2.0, l2_norm_clip=3.0), runs)
    assert engine.program.experimental_get_tracing_count() == traces


def test_a_fresh_start_is_glorot_times_the_scale():
    engine, model = engine_and_model()
    fixed, first, second = (
        engine.draw_run(
            dataclasses.replace(ARM, start=Start(fresh, 2.0)), np.random.default_rng(seed)
        ).state
        for seed, fresh in enumerate([False, True, True])
    )
    np.testing.assert_array_equal(fixed[0], 2 * model.get_weights()[0])
    assert first[0].std() == pytest.approx(2 * np.sqrt(2 / (64 + 32)), rel=0.06)
    assert abs(np.corrcoef(first[0].ravel(), second[0].ravel())[0, 1]) < 0.08
    assert not first[1].any()


@pytest.mark.slow
@pytest.mark.parametrize(("sampling", "variance"), [("poisson", 8 * 0.25 * 0.75), ("shuffle", 0)])
def test_a_gradient_canary_is_sampled_like_a_record(sampling, variance):
    engine, model = engine_and_model(x=np.zeros((40, 300), "float32"))
    nothing, pushes = CHANGE[:0], np.arange(9000) % 3 - 1
    arm = dataclasses.replace(
        with_config(sampling=sampling),
        change=nothing,
        query=Query(X, None, np.arange(9000)),
        pushes=pushes,
    )
    uses = (flat(model) - finals(engine, arm, [engine.draw_run(arm, RNG)])[0])[:9000] / (
        0.3 * 0.5 / 10
    )
    assert not uses[pushes == 0].any()
    counts = (uses * pushes)[pushes != 0]
    assert (counts.mean(), counts.var()) == pytest.approx((2, variance), abs=0.1)
