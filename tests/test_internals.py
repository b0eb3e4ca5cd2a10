"""The private parts of Keras and TensorFlow do what tfaudit relies on, and one file uses them."""

import ast
import contextlib
import inspect
import pathlib
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tfaudit import internals

SOURCE = pathlib.Path(internals.__file__).parent


def test_no_other_file_reaches_into_a_library():
    trees = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    del trees[pathlib.Path(internals.__file__)]
    for path, tree in trees.items():
        nodes = list(ast.walk(tree))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name)}
        private = {node.attr for node in attributes if re.match("_[a-z]", node.attr)}
        assert private - own <= {"_replace", "_asdict", "_make", "_fields"}, path
        assert not re.search(r"tensorflow\.python|keras\.src|__internal__", path.read_text()), path


def test_every_function_there_is_tried_here():
    functions = [name for name, _ in inspect.getmembers(internals, inspect.isfunction)]
    text = pathlib.Path(__file__).read_text()
    assert [name for name in functions if f"internals.{name}(" not in text] == ["NamedTuple"]


def test_layers_and_their_own_variables():
    dense = layers.Dense(2)
    inner = keras.Sequential([dense, dense])
    outer = layers.TimeDistributed(inner)
    outer.build((None, 3, 2))
    assert internals.layers_in(outer, recursive=False) == [inner]
    assert internals.layers_in(outer).count(dense) == 1
    assert [len(internals.own_trainable_variables(layer)) for layer in (outer, dense)] == [0, 2]
    assert internals.was_given_vocabulary(layers.IntegerLookup(vocabulary=[3]))
    assert not internals.was_given_vocabulary(layers.IntegerLookup())


def test_what_compile_and_loading_keep():
    model = keras.Sequential([keras.Input((1,))])
    model.compile("sgd", "mae")
    model.compute_loss(None, tf.ones((1, 1)), tf.ones((1, 1)))
    assert [loss.fn.__name__ for loss in internals.compiled_losses(model)] == [
        "mean_absolute_error"
    ]
    assert internals.strategy_of(model.optimizer) is tf.distribute.get_strategy()
    with keras.utils.custom_object_scope({"mine": len}):
        assert internals.loading_state()[0] == {"mine": len}


def test_a_stateless_optimizer_writes_only_to_the_scope():
    weight, optimizer = keras.Variable([1.0]), keras.optimizers.AdamW(0.5, weight_decay=1.0)
    internals.make_stateless(optimizer)
    optimizer.build([weight])
    with keras.StatelessScope() as scope:
        optimizer.apply([tf.ones(1)], [weight])
    np.testing.assert_allclose(scope.get_current_value(weight), [0], atol=1e-4)
    assert (weight.numpy(), optimizer.iterations.numpy()) == (1, 0)


def test_branches_can_be_taken_over():
    with internals.branching_by(lambda _, true_fn, false_fn: [true_fn(), false_fn()]):
        assert keras.ops.cond(tf.constant(True), lambda: 1, lambda: 2) == [1, 2]


def test_tracing():
    calls, counters, inside = [], [], []
    own = tf.function(lambda x: calls.append(1) or x)

    @contextlib.contextmanager
    def around():
        inside.append(1)
        yield

    @tf.function(autograph=False)
    def traced(x):
        graph = tf.compat.v1.get_default_graph()
        with internals.inlining_functions(), internals.around_custom_gradients(around):
            own(own(x))
            tf.recompute_grad(tf.square)(x)
            tf.custom_gradient(lambda x: (x, lambda up: up))(x)
        tf.while_loop(
            lambda at: at < 2,
            lambda at: counters.extend(internals.loop_counters(graph)) or [at + 1],
            [0],
        )

    traced(tf.ones(()))
    assert (len(calls), len(inside), len(internals.traced_graphs(traced))) == (2, 1, 1)
    assert ["loop_counter" in counter.name for counter in counters] == [True]
    [graph] = internals.traced_graphs(traced)
    assert "Less" in {node.op for node in internals.nodes_of(graph)}
    assert internals.takes_resource("AssignVariableOp") and not internals.takes_resource("AddV2")


def test_strategies():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        with internals.outside_strategy():
            assert not tf.distribute.has_strategy()
        with internals.already_merged(strategy):
            assert tf.__internal__.distribute.strategy_supports_no_merge_call()
        assert not tf.__internal__.distribute.strategy_supports_no_merge_call()


def test_replacing_puts_back_what_was_there():
    layer = layers.Dense(1)
    with internals.replaced(layer, "call", len), internals.replaced(layer, "units", 7):
        assert (layer.call, layer.units) == (len, 7)
    assert "call" not in vars(layer) and layer.units == 1


def test_a_listener_hears_a_checkpoints_variable(tmp_path):
    heard, path = (
        [],
        tf.train.Checkpoint(it=tf.Variable([[3.0]], dtype="float64")).write(tmp_path / "a"),
    )
    tf.train.Checkpoint(it=internals.checkpoint_listener(heard.append)).read(path)
    assert np.array(heard).tolist() == [[[3.0]]]


def test_the_stages_of_a_pipeline():
    rows = tf.data.Dataset.from_tensor_slices([5, 6])
    stages, dataset = (
        [],
        rows.repeat(3).shuffle(2, reshuffle_each_iteration=False).map(abs).batch(4),
    )
    while dataset is not rows:
        stages.append(internals.stage_of(dataset))
        [dataset] = stages[-1].sources
    found = [(stage.kind, stage.setting) for stage in stages]
    assert found == [("Batch", 4), ("Map", None), ("Shuffle", False), ("Repeat", 3)]
    assert stages[1].functions[0][0] is abs
    assert internals.stage_of(rows).setting[0].numpy().tolist() == [5, 6]


def test_cause_of_leaves_out_what_keras_adds_to_an_error():
    def fail(x):
        raise ValueError("The cause.")

    with pytest.raises(ValueError, match="Lambda") as caught:
        keras.layers.Lambda(fail)(tf.ones((1, 1)))
    assert internals.cause_of(caught.value) == "The cause."
