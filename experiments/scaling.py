"""Time and peak memory of an audit at ten times the trials, the records or the features."""

import time

import numpy as np
from benchmark import peak_memory

import tfaudit

CASES = {
    # trials, records, features
    "base": (100, 5000, 307),
    "10 × trials": (1000, 5000, 307),
    "10 × records": (100, 50_000, 307),
    "10 × features": (100, 5000, 3072),
    "the largest SVD": (1, 50_000, 3072),
}


def audit(trials, records, features):
    rng = np.random.default_rng(0)
    x, y = rng.random((records, features), np.float32), rng.integers(2, size=records)
    build, config = tfaudit.model_builder("lr", (features,), 2), tfaudit.DPConfig(epochs=4)
    options = {"poison": tfaudit.ClipBKD(tune=False), "poison_size": 1, "workers": 0}
    began = time.perf_counter()
    result = tfaudit.audit(build, x, y, config, trials=trials, calibration_trials=2, **options)
    return time.perf_counter() - began, result.training_seconds, x.nbytes / 1e9


def main():
    audit(1, 500, 10)  # Loads the libraries.
    for name, case in CASES.items():
        (seconds, training, data), memory = peak_memory(lambda case=case: audit(*case), ())
        print(
            f"{name:16} {case}  {seconds:5.1f} s, {training:5.1f} s of it training  "
            f"{memory:.2f} GB for {data:.2f} GB of data",
            flush=True,
        )


if __name__ == "__main__":
    main()
