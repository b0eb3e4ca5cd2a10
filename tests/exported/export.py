"""Writes the trial engine's XLA programs, their arguments and the CPU's answers to a folder.

`replay.py` then runs them on a machine that has a GPU and JAX, but no TensorFlow.
"""

import argparse
import gzip
import pathlib
import sys

import numpy as np
import tensorflow as tf

import tfaudit
from tfaudit.mechanism.neighbours import Change
from tfaudit.tasks.classification import Classification
from tfaudit.trials.backends.engine import Engine
from tfaudit.trials.jobs import Arm, Query, Start, TrainingSetup

sys.path.append(str(pathlib.Path(__file__).parents[2] / "experiments" / "peers"))
import workloads

# Records, epochs and stack sizes. The runs are those of experiments/benchmark.py.
RUNS = {
    "lr": (6000, 24, (1, 4, 16, 64, 256)),
    "fnn": (6000, 24, (1, 4, 16, 64, 256)),
    "cnn": (5000, 4, (1, 4, 16, 64)),
}
COMPARED = 2  # Distinct runs. A stack repeats them, which costs the same.


def export(name, folder):
    records, epochs, stacks = RUNS[name]
    x, y = workloads.data(name, records)
    build = tfaudit.model_builder(name, x.shape[1:], workloads.CLASSES[name])
    setup = TrainingSetup(
        x, y.astype("int32"), Classification(workloads.CLASSES[name]), build, build().get_weights()
    )
    engine = Engine(setup, xla=True)
    config = tfaudit.DPConfig(epochs=epochs, records=records)
    arm = Arm("", config, Start(), Change(np.arange(1), x[:1], y[:1]), Query(x[:1]))
    runs = [engine.draw_run(arm, np.random.default_rng(seed)) for seed in range(COMPARED)]
    stacked, shared, *sizes = engine.arguments(arm, runs)
    for stack in stacks:
        repeated = tf.nest.map_structure(
            lambda part, stack=stack: tf.gather(part, np.arange(stack) % COMPARED), stacked
        )
        text = engine.program.experimental_get_compiler_ir(repeated, shared, *sizes)
        packed = gzip.compress(text(stage="stablehlo").encode())
        (folder / f"{name}-{stack}.gz").write_bytes(packed)
    groups = {
        "stacked": tf.nest.flatten(stacked),
        "shared": [part for part in tf.nest.flatten(shared) if part is not None],
        "final": map(np.stack, zip(*(engine.train(arm, [run])[0] for run in runs), strict=True)),
    }
    for group, arrays in groups.items():
        np.savez_compressed(folder / f"{name}-{group}.npz", *arrays)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    flags = parser.parse_args()
    flags.folder.mkdir(exist_ok=True)
    for name in RUNS:
        export(name, flags.folder)
