"""A plain hand-written DP-SGD, and ways to get it wrong."""

import functools

import keras
import numpy as np
import tensorflow as tf

import tfaudit


def own_fit(model, loss, x, y, config, optimizer=keras.optimizers.SGD):
    private, inner = tfaudit.make_private(model), optimizer(config.learning_rate)
    private.compile(tfaudit.DPOptimizer(inner, config.l2_norm_clip, config.noise_multiplier), loss)
    private.fit(x, y, config.batch_size, config.epochs, verbose=0, sampling=config.sampling)


def batches(count, config, fault, rng):
    size, per_epoch = config.batch_size, -(-count // config.batch_size)
    if fault == "seeded sampler":
        rng = np.random.default_rng(0)
    for _ in range(config.epochs + (fault == "extra epoch")):
        order = rng.permutation(count)
        for step in range(per_epoch):
            if fault == "fixed-size batches":
                yield rng.choice(count, size, replace=False)
            elif fault == "with replacement":
                yield rng.integers(count, size=size)
            elif config.sampling == "shuffle" or fault == "shuffles":
                yield order[step * size : (step + 1) * size]
            else:
                yield np.flatnonzero(
                    rng.random(count) < size / count * (1.3 if fault == "high rate" else 1)
                )


def clipped_sum(parts, layers, x, clip, fault):
    """`parts` holds one [examples, size] matrix for each variable."""
    gradients = np.hstack(parts)

    def clipped(rows, bound=clip, norms=None):
        norms = np.linalg.norm(rows, axis=1) if norms is None else norms
        scaled = rows * np.minimum(1, bound / np.maximum(norms, 1e-30))[:, None]
        return scaled if fault == "overflow" else np.where(np.isfinite(norms)[:, None], scaled, 0)

    kinds = [type(layer).__name__ for layer in layers]
    if fault == "no clipping":
        return gradients.sum(0)
    if fault == "clip after averaging":
        return clipped(gradients.mean(0)[None])[0] * len(x)
    if fault == "clip each variable":
        return np.hstack([clipped(part) for part in parts]).sum(0)
    if fault == "clip each coordinate":
        return np.clip(gradients, -clip, clip).sum(0)
    if fault == "microbatches":
        groups = np.array_split(gradients, -(-len(x) // 4))
        return sum(clipped(group.mean(0)[None])[0] * len(group) for group in groups)
    if fault == "bias outside the norm":
        variables = [variable for layer in layers for variable in layer.trainable_variables]
        kernels = [p for p, v in zip(parts, variables, strict=True) if v.name != "bias"]
        return clipped(gradients, norms=np.linalg.norm(np.hstack(kernels), axis=1)).sum(0)
    if (
        x.ndim == 3
        and "Conv1D" not in kinds
        and fault == ("shared norm" if "Add" in kinds else "sequence norm")
    ):
        return clipped(gradients, norms=np.sqrt((x**2).sum((1, 2)))).sum(0)
    if fault == "skips bad steps" and not np.isfinite(gradients).all():
        return gradients[0] * 0 if np.isfinite(gradients[0]).all() else np.zeros(gradients.shape[1])
    return clipped(gradients, 1.0 if fault == "clip ignored" else clip).sum(0)


def noise(sizes, config, fault, rng, step):
    clip, size = config.l2_norm_clip, sum(sizes)
    factors = {
        "no noise": 0,
        "noise / batch": 1 / config.batch_size,
        "noise σ": 1 / clip,
        "noise σC²": clip,
        "5% less noise": 0.95,
        "5% more noise": 1.05,
        "noise once an epoch": step % config.steps_per_epoch == 0,
    }
    draw = rng.normal(size=size)
    if fault == "same noise each run":
        draw = np.random.default_rng(step).normal(size=size)
    if fault == "same noise each step":
        draw = np.random.default_rng(config.seed).normal(size=size)
    if fault == "same noise in variables":
        seed = rng.integers(2**60)
        draw = np.concatenate([np.random.default_rng(seed).normal(size=n) for n in sizes])
    if fault == "uniform noise":
        draw = rng.uniform(-(3**0.5), 3**0.5, size)
    if fault == "last variable unnoised" and len(sizes) > 1:
        draw[-sizes[-1] :] = 0
    return draw * config.noise_multiplier * clip * factors.get(fault, 1)


def divisor(drawn, config, fault):
    return {"drawn divisor": max(drawn, 1), "no divisor": 1}.get(fault, config.batch_size)


def plain(model, loss, x, y, config, fault=None):
    variables, rng = model.trainable_variables, np.random.default_rng(config.seed)
    sizes = [int(np.prod(v.shape)) for v in variables]
    if model.non_trainable_weights and fault != "batch statistics":
        raise ValueError("Layers with statistics are not supported.")

    def one(example):
        with tf.GradientTape() as tape:
            value = loss(example[1][None], model(example[0][None], training=False))[0]
            value += 0 if fault == "regularizer" else sum(model.losses)
        return [tf.reshape(tf.convert_to_tensor(g), [-1]) for g in tape.gradient(value, variables)]

    @tf.function(
        input_signature=[tf.TensorSpec((None, *a.shape[1:]), a.dtype) for a in (x, y)],
        autograph=False,
    )
    def per_example(xs, ys):
        return tf.map_fn(one, (xs, ys), fn_output_signature=[tf.float32] * len(sizes))

    for step, rows in enumerate(batches(len(x), config, fault, rng)):
        if fault == "skips empty" and not len(rows):
            continue
        total = noise(sizes, config, fault, rng, step)
        if len(rows):
            parts = [part.numpy().astype(float) for part in per_example(x[rows], y[rows])]
            with np.errstate(invalid="ignore"):
                total += clipped_sum(parts, model.layers, x[rows], config.l2_norm_clip, fault)
        if fault in ("regularizer", "batch statistics") and len(rows):
            with tf.GradientTape() as tape:
                model(x[rows], training=True)
                penalty = tf.constant(0.0) + sum(model.losses)
            extra = tape.gradient(
                penalty, [v.value for v in variables], unconnected_gradients="zero"
            )
            total += (
                np.concatenate([np.ravel(g) for g in extra]) * len(rows) * (fault == "regularizer")
            )
        total /= divisor(len(rows), config, fault)
        for variable, part in zip(variables, np.split(total, np.cumsum(sizes)), strict=False):
            variable.assign_sub((config.learning_rate * part).reshape(variable.shape))


def with_fault(fault):
    return functools.partial(plain, fault=fault)


def noise_too_small(model, loss, x, y, config):
    plain(model, loss, x, y, config, "noise / batch")
