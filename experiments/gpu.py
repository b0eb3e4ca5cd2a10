"""Checks and times the trial engine on a GPU: a seed must give the CPU's models."""

import argparse
import json
import os
import subprocess
import sys

import numpy as np
from peers import workloads

import tfaudit


def audit(model, trials):
    x, y = workloads.data(model, 6000)
    build = tfaudit.model_builder(model, x.shape[1:], workloads.CLASSES[model])
    config = tfaudit.DPConfig(epochs=2 if model == "cnn" else 24)
    options = {"poison": tfaudit.ClipBKD(tune=False), "access": "outputs", "poison_size": 1}
    options |= {"trials": trials, "calibration_trials": 2, "stop_early": False}
    return tfaudit.audit(build, x, y, config, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["lr", "fnn", "cnn"])
    parser.add_argument("--trials", type=int, default=1024)
    parser.add_argument("--reference", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.reference:
        print(json.dumps({model: audit(model, 4).scores_with for model in flags.models}))
        return
    command = [sys.executable, __file__, "--reference", "--models", *flags.models]
    on_cpu = json.loads(
        subprocess.check_output(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    )
    for model in flags.models:
        result = audit(model, max(flags.trials, 4))
        gap = np.abs(np.subtract(result.scores_with[:4], on_cpu[model])).max() / np.std(
            result.scores_with
        )
        print(
            f"{model} on {result.settings['device']}: "
            f"{result.models_trained / result.training_seconds:.1f} "
            f"models/s; scores differ from the CPU's by {gap:.1e} of their spread"
        )
        if gap > 0.1:
            sys.exit("That is more than rounding explains.")
    if "GPU" not in result.settings["device"]:
        sys.exit("TensorFlow sees no GPU here, so both runs were on the CPU.")


if __name__ == "__main__":
    main()
