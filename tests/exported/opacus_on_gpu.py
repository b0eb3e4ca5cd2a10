"""Times Opacus on a GPU, in each of its modes, on the runs that `export.py` writes."""

import pathlib
import sys

import torch

sys.path.append(str(pathlib.Path(__file__).parents[2] / "experiments" / "peers"))
import time_opacus
import workloads

torch.set_default_device("cuda")
for name, steps in (("lr", 576), ("fnn", 576), ("cnn", 80)):
    for mode in ("ghost", "hooks", "ew"):
        rate = workloads.steps_per_second(time_opacus.make_run(name, 250, mode), seconds=2)
        print(f"{name:4} Opacus, {mode:5}: {rate / steps:6.2f} models/s", flush=True)
