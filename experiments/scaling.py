"""Time and peak memory of an audit at ten times the trials, the records or the features."""

import concurrent.futures
import multiprocessing
import resource
import time

import numpy as np

import tfaudit

CASES = {
    # trials, records, features
    "base": (200, 5000, 307),
    "10 × trials": (2000, 5000, 307),
    "10 × records": (200, 50_000, 307),
    "10 × features": (200, 5000, 3072),
    "a large SVD": (1, 50_000, 3072),
    "a wide SVD": (1, 3072, 50_000),
}


def audit(trials, records, features):
    rng = np.random.default_rng(0)
    x, y = rng.random((records, features), np.float32), rng.integers(2, size=records)
    x[:, :5] = 0.5  # Constant columns, as the borders of images are.
    build, config = tfaudit.model_builder("lr", (features,), 2), tfaudit.DPConfig(epochs=4)
    options = {"poison": tfaudit.ClipBKD(tune=False), "poison_size": 1, "workers": 0}
    options |= {"trials": trials, "calibration_trials": 2, "stop_early": False}
    began = time.perf_counter()
    result = tfaudit.audit(build, x, y, config, **options)
    return time.perf_counter() - began, result.training_seconds, x.nbytes / 1e9


def measure(case):
    audit(1, 500, 10)  # Loads the libraries.
    return *audit(*case), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main():
    # A process for each case, so that each has its own peak.
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name, case in CASES.items():
            seconds, training, data, memory = pool.submit(measure, case).result()
            print(
                f"{name:14} {case!s:20} {seconds:5.1f} s, {training:5.1f} s of it training  "
                f"{memory:.2f} GB for {data:.2f} GB of data",
                flush=True,
            )


if __name__ == "__main__":
    main()
