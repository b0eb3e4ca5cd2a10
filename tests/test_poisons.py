import keras
import numpy as np
import pytest

import tfaudit
from tfaudit.attacks import crafted, frozen, geometry
from tfaudit.attacks.base import AttackContext, AttackerView
from tfaudit.mechanism.neighbours import neighbours_named
from tfaudit.tasks.classification import Classification

RNG = np.random.default_rng(0)


def candidates(attack, x, size=4, neighbours="add", **target):
    y = np.arange(len(x)) % 3
    context = AttackContext(
        neighbours_named(neighbours),
        np.random.default_rng(0),
        lambda q: np.tile([0.0, -1.0, 1.0], (len(q), 1)),
        size,
    )
    return attack.plan(AttackerView(x.astype("float32"), y, ("a", "b", "c"), **target), context)


def test_quiet_directions_are_those_of_a_full_svd():
    x = RNG.normal(size=(3000, 12)) @ RNG.normal(size=(12, 12))
    expected = np.linalg.svd(x, full_matrices=False)[2][:-4:-1]
    np.testing.assert_allclose(
        np.abs(geometry.quiet_directions(x, 3) @ expected.T), np.eye(3), atol=1e-5
    )


@pytest.mark.parametrize("shape", [(20, 5000), (20, 22), (200, 30)])
def test_quiet_directions_miss_all_data_if_records_are_few_or_columns_constant(shape):
    x = RNG.normal(size=shape).astype("float32")
    x[:, :3], x[:, 3] = 0.5, 0
    directions = geometry.quiet_directions(x, 3)
    np.testing.assert_allclose(directions @ directions.T, np.eye(3), atol=1e-5)
    assert np.abs(x @ directions.T).max() < 1e-4


def test_an_svd_past_the_limit_is_refused():
    with pytest.raises(tfaudit.SettingError, match="limit"):
        geometry.quiet_directions(np.broadcast_to(np.float32(0), (13_000, 13_000)), 1)


def test_the_papers_clipbkd_has_a_typical_norm_the_least_likely_label_and_its_test():
    x = RNG.random((100, 6, 6, 1))
    [found] = candidates(tfaudit.ClipBKD(tune=False), x)
    assert np.linalg.norm(found.poison.x[0]) == pytest.approx(
        np.linalg.norm(x.reshape(100, -1), axis=1).mean(), rel=1e-4
    )
    assert (found.poison.y.tolist(), found.flipped.tolist()) == ([1] * 4, [2] * 4)
    assert not found.query.queries[1].any()
    assert found.score(np.array([[9.0, 5, 9], [7, 2, 7]])) == 3
    for bounded in candidates(tfaudit.ClipBKD(valid_range=(0, 1)), x):
        assert 0 == bounded.poison.x.min() < bounded.poison.x.max() <= 1


@pytest.mark.parametrize(
    ("shape", "trigger"),
    [((28, 28), 25), ((28, 28, 1), 25), ((32, 32, 3), 75), ((100,), 25), ((4,), 2)],
)
def test_a_backdoor_on_the_last_class_changes_only_the_trigger(shape, trigger):
    x = RNG.random((30, *shape)).astype("float32") / 2
    x[0].flat[-1] = 1
    [found] = candidates(tfaudit.Backdoor(), x)
    changed = found.poison.x != x[found.poison.slots]
    assert changed.reshape(4, -1).sum(1).tolist() == [trigger] * 4
    assert (found.poison.x[changed] == 1).all()
    assert changed.reshape(4, -1)[:, 0].all()
    assert found.poison.y.tolist() == [2] * 4
    assert 2 not in found.flipped


def test_neighbours_differ_in_exactly_k_records():
    [found] = candidates(tfaudit.ClipBKD(tune=False), RNG.random((30, 5)))
    (present, blank), (_, clean), (_, flipped) = (
        found.sides(3, neighbours_named(n)) for n in ("add", "replace", "flip")
    )
    assert len(set(present.slots)) == 3
    assert (blank.slots.tolist(), blank.absent.all()) == (present.slots.tolist(), True)
    assert len(clean.slots) == 0
    np.testing.assert_array_equal(flipped.x, present.x)
    assert (flipped.y != present.y).all()


def transfer_model(functional):
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(6, "tanh", trainable=False),
        keras.layers.Rescaling(3.0),
        keras.layers.Dense(3),
    ]
    inputs = keras.Input((20,))
    return (
        keras.Model(inputs, layers[2](layers[1](layers[0](inputs))))
        if functional
        else keras.Sequential([inputs, *layers])
    )


@pytest.mark.parametrize("functional", [False, True])
def test_behind_frozen_layers_the_poison_reaches_the_quietest_feature(functional):
    model, x = transfer_model(functional), RNG.normal(size=(200, 20)).astype("float32") / 4
    split = frozen.split_frozen(model)
    np.testing.assert_allclose(split.head(split.embed(x)), model(x), atol=1e-5)
    [found] = candidates(tfaudit.ClipBKD(tune=False), x, model=model, split=split)
    reached, wanted = split.embed(found.poison.x)[0], np.linalg.svd(split.embed(x))[2][-1]
    assert abs(reached @ wanted) / np.linalg.norm(reached) > 0.99


def test_behind_a_relu_the_poison_is_long_and_quiet_even_if_a_unit_is_dead():
    keras.utils.set_random_seed(0)
    front = keras.layers.Dense(12, "relu", trainable=False)
    model = keras.Sequential([keras.Input((20,)), front, keras.layers.Dense(2)])
    front.bias.assign([-1e4] + [0.0] * 11)  # The quietest direction, which no input reaches.
    x, split = RNG.normal(size=(200, 20)).astype("float32"), frozen.split_frozen(model)
    [found] = candidates(tfaudit.ClipBKD(tune=False), x, model=model, split=split)
    data, reached = split.embed(x), split.embed(found.poison.x)[0]
    norms = np.linalg.norm(data, axis=1)
    assert np.linalg.norm(reached) == pytest.approx(norms.mean(), rel=0.2)
    loudness_of_records = np.linalg.norm(data @ data.T, axis=0) / norms
    assert np.linalg.norm(data @ reached) / np.linalg.norm(reached) < loudness_of_records.min()


def test_a_skip_connection_or_a_random_layer_prevents_the_split():
    inputs = keras.Input((4,))
    hidden = keras.layers.Dense(4)(keras.layers.Dense(4, trainable=False)(inputs))
    assert frozen.split_frozen(keras.Model(inputs, hidden + inputs)) is None
    layers = (
        keras.layers.Dropout(0.5),
        keras.layers.Dense(4, trainable=False),
        keras.layers.Dense(2),
    )
    assert frozen.split_frozen(keras.Sequential([inputs, *layers])) is None


@pytest.mark.parametrize(("neighbours", "margin"), [("flip", 0), ("add", -8)])
@pytest.mark.parametrize("kind", ["lr", "fnn"])
def test_a_crafted_start_sets_the_poisons_margin(kind, neighbours, margin):
    x, model = RNG.random((60, 100)).astype("float32"), tfaudit.model_builder(kind, (100,), 3)()
    [found] = candidates(tfaudit.ClipBKD(tune=False), x, neighbours=neighbours)
    target, config = (
        AttackerView(x, np.arange(60) % 3, (0, 1, 2), model),
        tfaudit.DPConfig(batch_size=30, records=60, learning_rate=0.02),
    )
    given = config, neighbours_named(neighbours), Classification(3)
    model.set_weights(crafted.keep_poison_clipped(target, found, *given))
    logits = np.asarray(model(found.poison.x))[0]
    assert logits[1] - logits[2] == pytest.approx(margin, abs=1e-3)
    if kind == "fnn":
        kernel, bias = model.get_weights()[:2]
        assert ((found.poison.x[0] @ kernel + bias > 0) == (np.arange(32) < 2)).all()
        assert (x @ kernel + bias)[:, :2].max() < 0
