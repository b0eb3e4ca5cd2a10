"""What follows the noise is never called a leak, and hides no fault that can still be read."""

import dataclasses
import functools
import re

import faulty
import keras
import numpy as np
import pytest
import tensorflow as tf
from test_checker import check_here, check_through

import tfaudit
from tfaudit.checker.base_adapter import WeightChanges
from tfaudit.report.results import report_of

SGD, SCHEDULES = keras.optimizers.SGD, keras.optimizers.schedules


def keras_rule(make):
    """`make(rate, config)` gives a Keras optimizer."""

    def rule(config, sizes):
        optimizer = make(config.learning_rate, config)
        weights = [keras.Variable(np.zeros((size, 1), "float32")) for size in sizes]
        optimizer.build(weights)

        def apply(gradients):
            optimizer.apply([tf.constant(g[:, None], tf.float32) for g in gradients], weights)

        def finish():
            optimizer.finalize_variable_values(weights)
            return [weight.numpy().ravel().astype(float) for weight in weights]

        return apply, finish

    return rule


def rates(rate):
    """Plain SGD at `rate(step, variable, config)` times the claimed rate."""

    def rule(config, sizes):
        weights, steps = [np.zeros(size) for size in sizes], iter(range(10**6))

        def apply(gradients):
            step = next(steps)
            for at, gradient in enumerate(gradients):
                weights[at] -= config.learning_rate * rate(step, at, config) * gradient

        return apply, lambda: weights

    return rule


def sgd(**options):
    return keras_rule(lambda rate, _: SGD(rate, **options))


def check_rule(rule, fault=None, sampling="poisson", loss_weight=1, alter=lambda config: config):
    """Checks DP-SGD with this update rule. Gradients are written out, which saves tracing."""

    def train(job):
        rng, config, x = np.random.default_rng(job.entropy), alter(job.config), job.x
        config = dataclasses.replace(config, seed=int(rng.integers(2**31)))
        if job.model not in ("linear", "halves", "wide") or x.ndim > 2:
            return WeightChanges([], [], "ValueError: not simulated")
        parts = np.split(x, 2 if job.model == "halves" else 1, axis=1)
        if job.model == "wide":
            parts = [np.repeat(part, 200, 1) for part in (x, x, np.ones_like(x[:, :1]))]
        with np.errstate(over="ignore"):
            parts = [part * np.float32(-loss_weight * job.y[:, None]) for part in parts]
        sizes = [part.shape[1] for part in parts]
        apply, finish = rule(config, sizes)
        for step, rows in enumerate(faulty.batches(len(x), config, fault, rng)):
            total = faulty.noise(sizes, config, fault, rng, step)
            if job.y[rows].any():
                drawn = [part[rows].astype(float) for part in parts]
                with np.errstate(invalid="ignore"):
                    total += faulty.clipped_sum(drawn, [], x[rows], config.l2_norm_clip, fault)
            divisor = faulty.divisor(len(rows), config, fault)
            apply(np.split(total / divisor, np.cumsum(sizes)[:-1]))
        return WeightChanges(finish(), [])

    return check_through(train, sampling)


def leaks(check):
    return [finding.cause for finding in check.findings if finding.leak]


RESCALED, UNEVEN, STILL = "rescales or clips", "steps differ in size", "first step moves nothing"
ADAPTIVE = ("Adam", "AdamW", "RMSprop", "Lion", "Adagrad", "Adadelta", "Adafactor", "Ftrl", "Lamb")
UNREADABLE = {
    **{
        name: (keras_rule(lambda rate, _, n=name: getattr(keras.optimizers, n)(rate)), "")
        for name in ADAPTIVE
    },
    "Adam at its own rate": (keras_rule(lambda *_: keras.optimizers.Adam()), RESCALED),
    "momentum": (sgd(momentum=0.9), UNEVEN),
    "Nesterov at its own rate": (keras_rule(lambda *_: SGD(0.01, 0.9, True)), UNEVEN),
    "weight decay": (sgd(weight_decay=0.004), UNEVEN),
    "averaged weights": (sgd(use_ema=True), UNEVEN),
    "accumulation": (sgd(gradient_accumulation_steps=4), STILL),
    "long accumulation": (rates(lambda step, *_: step % 64 == 63), STILL),
    **{f"clipnorm {c}": (sgd(clipnorm=c), RESCALED) for c in (1e-4, 0.055, 1.0, 14.0)},
    **{f"clipvalue {c}": (sgd(clipvalue=c), RESCALED) for c in (0.003, 0.2)},
    "global clipnorm": (sgd(global_clipnorm=1.0), RESCALED),
    "warm-up": (rates(lambda step, *_: min((step + 1) / 10, 1)), UNEVEN),
    "warm-up from 0": (rates(lambda step, *_: min(step / 10, 1)), STILL),
    "one epoch's warm-up": (rates(lambda t, _, c: min((t + 1) / c.steps_per_epoch, 1)), UNEVEN),
    "a late drop": (rates(lambda step, *_: 0.1 if step >= 30 else 1), UNEVEN),
    "a late doubling": (rates(lambda step, *_: 2 if step >= 45 else 1), UNEVEN),
    "a slow decay": (rates(lambda step, *_: 0.9997**step), UNEVEN),
    "a rate for each variable": (rates(lambda _, at, __: 3.0**at), "different learning rates"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_step_that_cannot_be_read_is_inconclusive_and_says_why(name):
    rule, reason = UNREADABLE[name]
    check = check_rule(rule)
    assert leaks(check) == []
    assert (check.verdict, check.passed, bool(check)) == ("inconclusive", False, False)
    assert re.search(f"did not run, since .*{reason}", check.reason)


@pytest.mark.parametrize("name", ["warm-up", "one epoch's warm-up", "a late doubling"])
def test_a_schedule_is_no_leak_under_shuffling_either(name):
    check = check_rule(UNREADABLE[name][0], sampling="shuffle")
    assert (check.verdict, leaks(check)) == ("inconclusive", [])


def test_a_limit_that_only_tiny_batches_reach_is_no_skipped_step():
    check = check_rule(sgd(clipnorm=300.0))
    assert check.findings == []
    assert "empty batches" in check.not_run


@pytest.mark.parametrize("weight", [1, 0.5, 19])
def test_a_rate_or_a_loss_weight_of_its_own_is_a_finding_but_no_leak(weight):
    check = check_rule(rates(lambda *_: 0.1), loss_weight=weight)
    assert leaks(check) == []
    assert "learning rate" in check.findings[0].cause


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("momentum", "no clipping", "no clipping"),
        ("momentum", "5% less noise", r"[3-6]\.\d% too small"),
        ("warm-up", "noise σ", "σ in place"),
        ("warm-up", "clip ignored", "setting is ignored"),
        ("Adam", "no noise", "no noise at all"),
        ("Adam", "same noise each run", "Every run"),
        ("Adam", "same noise in variables", "Two variables"),
        ("clipnorm 1.0", "noise / batch", "too small"),
        ("clipnorm 1.0", "shuffles", "shuffled"),
        ("clipnorm 1.0", "drawn divisor", "drawn batch"),
    ],
)
def test_a_fault_that_can_still_be_read_is_named(name, fault, cause):
    [leak] = leaks(check_rule(UNREADABLE[name][0], fault))
    assert re.search(cause, leak)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (lambda c: {"noise_multiplier": 1.0}, "multiplier is left out"),
        (lambda c: {"noise_multiplier": (c.noise_multiplier / c.l2_norm_clip) ** 0.5}, "variance"),
        (lambda c: {"noise_multiplier": 1.1, "l2_norm_clip": 1.0}, "too small"),
        (lambda c: {"noise_multiplier": 4.0}, "too large"),
        (lambda c: {"noise_multiplier": c.noise_multiplier * c.batch_size}, "after dividing"),
    ],
)
def test_noise_that_ignores_its_setting_is_not_taken_for_an_optimizer(settings, cause):
    check = check_rule(rates(lambda *_: 1), alter=lambda c: dataclasses.replace(c, **settings(c)))
    [finding] = check.findings
    assert cause in finding.cause
    assert finding.leak == (cause not in ("too large", "after dividing"))


@pytest.mark.parametrize(
    "optimizer",
    [
        keras.optimizers.Adam,
        lambda rate: SGD(SCHEDULES.CosineDecay(rate / 10, 99, warmup_target=rate, warmup_steps=9)),
    ],
    ids=["Adam", "warm-up"],
)
@pytest.mark.slow
def test_our_own_optimizer_is_never_accused(optimizer):
    check = check_here(functools.partial(faulty.own_fit, optimizer=optimizer))
    assert (check.verdict, leaks(check)) == ("inconclusive", [])


@pytest.mark.slow
def test_weight_decay_is_not_taken_for_an_unclipped_regularizer():
    def decayed(model, loss, x, y, config):
        for variable in model.trainable_variables:
            variable.assign(0.9 * variable)
        faulty.plain(model, loss, x, y, config)

    assert check_here(decayed).passed


class OwnStep(keras.Model):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            value = self.compute_loss(data[0], data[1], self(data[0]))
        self.optimizer.apply(tape.gradient(value, self.trainable_weights), self.trainable_weights)
        return {}


@pytest.mark.parametrize("wrap", [lambda model: model, lambda m: OwnStep(m.input, m.output)])
@pytest.mark.slow
def test_code_that_leaves_the_mean_to_compile_divides_by_the_batch_size(wrap):
    def not_private(model, loss, x, y, config):
        assert len(x) == config.batch_size and x.ndim == 2, "Only what the first probes need."
        model = wrap(model)
        model.compile(SGD(config.learning_rate), loss)
        for _ in range(config.epochs):
            model.train_on_batch(x, y)

    check = check_here(not_private)
    assert check.measurements[0].status == "ok"
    assert "no clipping" in check.findings[0].cause


@pytest.mark.slow
def test_a_trainer_with_a_loss_of_its_own_is_told_and_not_accused():
    def train(model, loss, x, y, config):
        own = functools.partial(keras.losses.sparse_categorical_crossentropy, from_logits=True)
        faulty.plain(model, own, x, y, config)

    with pytest.raises(tfaudit.TrainerError, match="never called the loss"):
        check_here(train)


def finished_by(change):
    def rule(config, sizes):
        apply, finish = rates(lambda *_: 1)(config, sizes)
        return apply, lambda: list(map(change, finish()))

    return rule


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w * (np.abs(w) >= np.quantile(np.abs(w), 0.1)),
        lambda w: w * (np.abs(w) >= np.quantile(np.abs(w), 0.9)),
        lambda w: np.maximum(w, 0),
    ],
    ids=["light pruning", "heavy pruning", "no negative weights"],
)
def test_zeroing_weights_after_the_noise_is_no_leak(change):
    check = check_rule(finished_by(change))
    assert (check.verdict, check.findings) == ("inconclusive", [])
    assert "pruning" in check.reason
    assert "Every run" in leaks(check_rule(finished_by(change), "same noise each run"))[0]


@pytest.mark.parametrize(
    ("fault", "settings", "verdict"),
    [
        (None, lambda c: {"l2_norm_clip": 1.0}, "inconclusive"),
        (
            "clip each variable",
            lambda c: {"noise_multiplier": 1.5 * c.noise_multiplier},
            "inconclusive",
        ),
        (
            "clip each variable",
            lambda c: {"noise_multiplier": 1.2 * c.noise_multiplier},
            "violation",
        ),
        ("microbatches", lambda c: {"noise_multiplier": 8 * c.noise_multiplier}, "inconclusive"),
        ("microbatches", lambda c: {"noise_multiplier": 2 * c.noise_multiplier}, "violation"),
    ],
)
def test_other_clipping_is_no_leak_if_the_noise_is_scaled_to_it(fault, settings, verdict):
    check = check_rule(
        rates(lambda *_: 1), fault, alter=lambda c: dataclasses.replace(c, **settings(c))
    )
    assert check.verdict == verdict
    assert str(report_of(check)).lower().startswith(verdict)


@pytest.mark.parametrize(
    "keep",
    [lambda rows, count: rows < 0.9 * count, lambda rows, count: (rows % 2 == 0) | (count <= 40)],
    ids=["held out", "a lower rate"],
)
def test_using_records_less_is_no_leak_and_no_pass(monkeypatch, keep):
    draw = faulty.batches
    monkeypatch.setattr(
        faulty, "batches", lambda count, *rest: (b[keep(b, count)] for b in draw(count, *rest))
    )
    assert check_rule(rates(lambda *_: 1)).verdict == "inconclusive"
