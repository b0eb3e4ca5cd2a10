"""Seconds for each feature, from Python and from the command line, on a small and a large input."""

import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np

import tfaudit

SIZES = {
    # TFDS records, rows of a table with 100 features, scores a side
    "small": (1000, 1000, 1000),
    "large": (50_000, 100_000, 1_000_000),
}
FEW_TRIALS = {"trials": 4, "calibration_trials": 2, "poison_size": 1}


def timed(name, work, *arguments, **options):
    began = time.perf_counter()
    result = work(*arguments, **options)
    print(f"  {name:44} {time.perf_counter() - began:6.2f} s", flush=True)
    return result


def command(module, status=0, **flags):
    line = [sys.executable, "-m", f"tfaudit.{module}"]
    line += [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    assert status != 1 or "Inconclusive" in done.stdout, done.stderr


def write_table(path, **columns):
    rows = np.column_stack(list(columns.values()))
    np.savetxt(path, rows, "%.5g", ",", header=",".join(columns), comments="")
    return path


def time_data(folder, records, rows):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(rows, 100)), rng.integers(3, size=rows)
    table = write_table(folder / "x.csv", label=y, **{f"x{at}": x[:, at] for at in range(100)})
    np.savez(folder / "x.npz", x=x, y=y)
    timed("load_data, .csv", tfaudit.load_data, table)
    timed("load_data, .npz", tfaudit.load_data, folder / "x.npz")
    data = timed("load_data, CIFAR-10", tfaudit.load_data, "cifar10", train_size=records)

    config = tfaudit.DPConfig(epochs=1).for_records(records)
    config = timed("calibrate_noise", tfaudit.calibrate_noise, config, 4.0)
    build = tfaudit.model_builder("lr", data.x.shape[1:], len(data.classes))
    result = timed("audit of CIFAR-10", tfaudit.audit, build, data, None, config, **FEW_TRIALS)
    print(
        f"  {f'  training its {result.models_trained} models':44} {result.training_seconds:6.2f} s"
    )
    timed("  its report", result.save, folder / "python")

    few = {"epochs": 1, "status": 1, **FEW_TRIALS}  # So few trials are inconclusive.
    images = {"dataset": "cifar10", "train_size": records, "output_dir": folder / "images"}
    timed(
        "python -m tfaudit.run, .csv",
        command,
        "run",
        dataset=table,
        output_dir=folder / "table",
        **few,
    )
    timed("python -m tfaudit.run, CIFAR-10", command, "run", **images, **few)
    timed("  again, with all trials done", command, "run", **images, **few)


def time_scores(folder, count):
    poisoned = np.arange(2 * count) < count
    scores = np.random.default_rng(0).normal(poisoned)
    sides = scores[poisoned], scores[~poisoned]
    timed("epsilon_lower_bound", tfaudit.epsilon_lower_bound, *sides)
    timed("audit_scores, with its report", tfaudit.audit_scores, *sides, output_dir=folder / "a")
    table = write_table(folder / "scores.csv", score=scores, poisoned=poisoned)
    timed("python -m tfaudit.score, .csv", command, "score", scores=table, output_dir=folder / "b")


def main():
    print("start-up")
    timed("python -m tfaudit.run --help", command, "run", help=True)
    timed("python -m tfaudit.run with a bad flag", command, "run", status=2, trials=0)
    timed("import tensorflow", __import__, "tensorflow")
    for size, (records, rows, scores) in SIZES.items():
        print(size)
        with tempfile.TemporaryDirectory() as folder:
            time_data(pathlib.Path(folder), records, rows)
            time_scores(pathlib.Path(folder), scores)


if __name__ == "__main__":
    main()
