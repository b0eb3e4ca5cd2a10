"""The settings of Jagielski, Ullman and Oprea (2020), shared by the experiments."""

import argparse
import math
import pathlib

import tfaudit

LEVELS = (1, 2, 4, 8, 16, math.inf)

_RUNS = {
    # epochs, learning rate, batch size, and the noise multiplier of each level
    "fashion_mnist": (24, 0.15, 250, (5.02, 2.68, 1.55, 1.01, 0.73, 0)),
    "cifar10": (20, 0.8, 500, (5.04, 2.70, 1.56, 1.02, 0.74, 0)),
    "tabular": (100, 2.0, 250, (7.78, 4.04, 2.20, 1.31, 0.89, 0)),
}


def config(data, level, clip=1.0, sampling="shuffle"):
    epochs, rate, batch, noise = _RUNS[data]
    return tfaudit.DPConfig(clip, noise[LEVELS.index(level)], batch, epochs, rate, sampling)


def two_classes(name):
    return tfaudit.load_data(name, classes=(0, 1), train_size=10_000 if name == "cifar10" else 6000)


def numbers(text):
    return [float(part) for part in text.split(",")]


def parser(description):
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--output_dir", type=pathlib.Path, default="tfaudit-results/experiments")
    flags.add_argument("--levels", type=numbers, default=LEVELS, help="the paper's ε_th")
    flags.add_argument("--seed", type=int, default=0)
    return flags


def add_protocol_flags(flags):
    flags.add_argument("--neighbours", default="replace")
    flags.add_argument("--trials", type=int, default=500)
    flags.add_argument("--calibration_trials", type=int, default=500)


def audit_cell(flags, name, build_model, data, run, poison, **settings):
    """One cell under the paper's protocol. It resumes from its own folder."""
    return tfaudit.audit(
        build_model,
        data.x,
        data.y,
        run,
        poison=poison,
        trials=flags.trials,
        calibration_trials=flags.calibration_trials,
        stop_early=False,
        alpha=0.01,
        access="outputs",
        neighbours=flags.neighbours,
        seed=flags.seed,
        output_dir=flags.output_dir / f"{name}-{flags.neighbours}-seed{flags.seed}",
        **settings,
    )


def show(name, result, paper):
    proven = math.floor(result.epsilon_lower * 100) / 100
    print(
        f"{name:48} measured {proven:5.2f}  paper {paper!s:>5}  "
        f"k={result.evidence.get('poison_size', '-')}  accuracy {result.accuracy:.3f}  "
        f"{result.models_trained} models in {result.training_seconds:.0f} s",
        flush=True,
    )
