"""Speed beside TF Privacy 0.9 and Opacus, each in its own environment and its fastest mode.

`trials` times models per second through `tfaudit.audit`; a peer gets all cores in the better of
one process or one for each core, and pays nothing for building a model or testing it. `fit` times
steps per second through `private.fit`; a peer takes fixed-size batches straight from memory.
"""

import argparse
import contextlib
import functools
import json
import os
import pathlib
import subprocess
import threading
import time

import psutil
from peers import workloads

import tfaudit

MODES = {
    "tf_privacy": ("fast", "fast xla", "vectorized", "vectorized xla"),
    "opacus": ("ghost", "hooks", "ew"),
}
# Records, epochs and trials.
RUNS = {"lr": (6000, 24, 400), "fnn": (6000, 24, 200), "cnn": (5000, 4, 60)}
HOPELESS = 4  # A mode this many times behind its library's best is not tried again on that model.


class Peer:
    def __init__(self, name, python, processes):
        self.name, self.label = name, f"{processes} processes" if processes > 1 else "1 process"
        threads = str(os.cpu_count() // processes)
        limits = dict.fromkeys(
            ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), threads
        )
        command = [python, pathlib.Path(__file__).parent / "peers" / f"time_{name}.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.processes = [
            subprocess.Popen(command, text=True, env=os.environ | limits, **pipes)
            for _ in range(processes)
        ]

    def ask(self, **request):
        for process in self.processes:
            print(json.dumps(request), file=process.stdin, flush=True)
        return [json.loads(process.stdout.readline()) for process in self.processes]

    def rate(self, model, batch, mode, seconds):
        if isinstance(self.ask(model=model, batch=batch, mode=mode)[0], str):
            return 0.0
        return sum(self.ask(seconds=seconds))


def best_peer(peers, model, batch, seconds, dropped):
    """Prints each peer's fastest mode, and returns the fastest rate of all."""
    best = 0.0
    for peer in peers:
        modes = [mode for mode in MODES[peer.name] if (peer.name, model, mode) not in dropped]
        rates = {mode: peer.rate(model, batch, mode, seconds) for mode in modes}
        dropped |= {
            (peer.name, model, mode)
            for mode in modes
            if HOPELESS * rates[mode] < max(rates.values())
        }
        mode = max(rates, key=rates.get)
        print(f"  {peer.name:12} {rates[mode]:9.2f} steps/s  ({mode}, {peer.label})", flush=True)
        best = max(best, rates[mode])
    return best or float("nan")


def peak_memory(work, others):
    """The result, and the most GB that this process and its workers held."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(2):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            with contextlib.suppress(psutil.NoSuchProcess):
                # Proportional sizes count the libraries that they share once.
                held = sum(p.memory_full_info().pss for p in family if p.pid not in others)
                peak[0] = max(peak[0], held)

    threading.Thread(target=watch, daemon=True).start()
    result = work()
    done.set()
    return result, peak[0] / 1e9


def time_trials(flags, peers):
    others = {process.pid for peer in peers for process in peer.processes}
    for model in flags.models or RUNS:
        records, epochs, trials = RUNS[model]
        config = tfaudit.DPConfig(epochs=epochs, sampling="shuffle", records=records)
        print(f"{model}: {config.steps} steps of {config.batch_size}")
        peer = best_peer(peers, model, config.batch_size, flags.seconds, set()) / config.steps
        x, y = workloads.data(model, records)
        build = tfaudit.model_builder(model, x.shape[1:], workloads.CLASSES[model])
        options = {"trials": flags.trials or trials, "calibration_trials": 4, "poison_size": 1}
        options |= {"poison": tfaudit.ClipBKD(tune=False), "stop_early": False}
        audit = functools.partial(tfaudit.audit, build, x, y, config, **options)
        result, memory = peak_memory(audit, others)
        ours = result.models_trained / result.training_seconds
        print(
            f"  tfaudit {ours:.2f} models/s, best peer {peer:.2f}: "
            f"{ours / peer:.1f} times; peak {memory:.2f} GB",
            flush=True,
        )


def fit_rate(model, batch, seconds, private):
    import keras

    net, optimizer = workloads.keras_model(model), keras.optimizers.SGD(0.15)
    if private:
        net, optimizer = tfaudit.make_private(net), tfaudit.DPOptimizer(optimizer, 1.0, 1.1)
    net.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    records = 3072 if model == "cifar" else 16_384
    x, y = workloads.data(model, records)

    def epochs(count):
        began = time.perf_counter()
        net.fit(x, y, batch_size=batch, epochs=count, verbose=0)
        return time.perf_counter() - began

    epochs(1)
    once = epochs(1)
    count = max(int(seconds / once), 1)
    return records / batch / min(once, epochs(count) / count)


def time_fit(flags, peers):
    dropped = set()
    for model in flags.models or ("mlp", "cnn", "cifar", "text"):
        for batch in (64, 1024):
            print(f"{model}, batch {batch}")
            peer = best_peer(peers, model, batch, flags.seconds, dropped)
            plain, ours = (
                fit_rate(model, batch, flags.seconds, private) for private in (False, True)
            )
            print(
                f"  {'plain Keras':12} {plain:9.2f} steps/s\n"
                f"  {'tfaudit':12} {ours:9.2f} steps/s  {ours / peer:.1f} times",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("trials", "fit"))
    for name in MODES:
        parser.add_argument(f"--{name}", metavar="PYTHON", help="the interpreter that has it")
    parser.add_argument("--models", nargs="+", choices=workloads.CLASSES)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each timing")
    parser.add_argument("--trials", type=int, help="a side, for tfaudit")
    flags = parser.parse_args()
    layouts = sorted({1, os.cpu_count()}) if flags.what == "trials" else [1]
    pythons = {name: python for name in MODES if (python := getattr(flags, name))}
    peers = [Peer(name, python, count) for name, python in pythons.items() for count in layouts]
    for peer in peers:  # Let all finish importing before anything is timed.
        peer.ask(model="lr", batch=1, mode=MODES[peer.name][0])
    {"trials": time_trials, "fit": time_fit}[flags.what](flags, peers)


if __name__ == "__main__":
    main()
