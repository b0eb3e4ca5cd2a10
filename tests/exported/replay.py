"""Runs what `export.py` wrote through JAX: compares it with the CPU's answers, and times it."""

import argparse
import gzip
import pathlib
import time

import jax
import jax.extend
import numpy as np

jax.config.update("jax_enable_x64", True)  # The optimizer counts its steps in 64 bits.


def replay(path):
    name, stack = path.stem.split("-")
    stacked, shared, final = (
        list(np.load(path.with_name(f"{name}-{group}.npz")).values())
        for group in ("stacked", "shared", "final")
    )
    stacked, final = (
        [part[np.arange(int(stack)) % len(part)] for part in group] for group in (stacked, final)
    )
    backend, began = jax.extend.backend.get_backend(), time.perf_counter()
    text = gzip.decompress(path.read_bytes()).decode()
    program = backend.compile_and_load(text, backend.devices()[:1])
    compiling, shared = time.perf_counter() - began, jax.device_put(shared)
    seconds = []
    for _ in range(3):  # Each time includes sending the batches up and the weights down.
        began = time.perf_counter()
        found = jax.device_get(program.execute([*jax.device_put(stacked), *shared]))
        seconds.append(time.perf_counter() - began)
    start, found, final = (
        np.concatenate([part.ravel() for part in group if part.ndim > 1])  # No step count.
        for group in (stacked[: len(final)], found, final)
    )
    gap = np.linalg.norm(found - final) / np.linalg.norm(final - start)
    print(
        f"{name:4} stack {stack:>3}: {int(stack) / min(seconds):8.1f} models/s, "
        f"compiled in {compiling:.1f} s, {gap:.0e} of the update from the CPU's",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    print(jax.devices()[0].device_kind, "with JAX", jax.__version__)
    paths = parser.parse_args().folder.glob("*.gz")
    for path in sorted(paths, key=lambda path: (path.stem.split("-")[0], len(path.stem), path)):
        replay(path)
