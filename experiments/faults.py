"""How soon the default audit catches a faulty trainer, against a claim of 4.

The trainer is logistic regression in NumPy. It trains a Keras model's weights in place, or with
--arrays takes only arrays, and then the audit does not know its start.
"""

import argparse
import dataclasses
import math
import statistics

import numpy as np

import tfaudit


@dataclasses.dataclass(frozen=True)
class Trainer:
    """DP-SGD, with its noise, clip norm and rate multiplied by these."""

    noise: float = 1.0
    clip: float = 1.0
    rate: float = 1.0
    shuffles: bool = False

    def batches(self, config, count, rng):
        for _ in range(config.epochs):
            if self.shuffles:
                yield from np.array_split(rng.permutation(count), config.steps_per_epoch)
                continue
            for _ in range(config.steps_per_epoch):
                yield np.flatnonzero(rng.random(count) < self.rate * config.sampling_rate)

    def train(self, weights, x, y, config):
        """The last row of `weights` is the bias. A record with the label -1 is absent."""
        rng, x = np.random.default_rng(config.seed), with_ones(x)
        lengths, clip = np.linalg.norm(x, axis=1), self.clip * config.l2_norm_clip
        deviation = self.noise * config.noise_multiplier * config.l2_norm_clip
        for drawn in self.batches(config, len(x), rng):
            rows = drawn[y[drawn] >= 0]
            batch = x[rows]
            logits = batch @ weights
            errors = np.exp(logits - logits.max(1, keepdims=True))
            errors /= errors.sum(1, keepdims=True)
            errors[np.arange(len(rows)), y[rows]] -= 1
            norms = lengths[rows] * np.linalg.norm(errors, axis=1)
            errors *= (clip / np.maximum(norms, clip))[:, None]
            total = (errors.T @ batch).T + deviation * rng.standard_normal(weights.shape, "f4")
            weights = weights - config.learning_rate / config.batch_size * total
        return weights

    def on_model(self, model, loss, x, y, config):
        weights = self.train(np.vstack(model.get_weights()), x, y, config)
        model.set_weights([weights[:-1], weights[-1]])

    def on_arrays(self, x, y, config):
        weights = self.train(np.zeros((x[0].size + 1, y.max() + 1), "f4"), x, y, config)
        return lambda inputs: with_ones(inputs) @ weights


def with_ones(x):
    return np.hstack([x.reshape(len(x), -1), np.ones((len(x), 1), "f4")])


FAULTS = {
    "none": Trainer(),
    "no-noise": Trainer(noise=0),
    "half-noise": Trainer(noise=1 / 2),
    "two-thirds-noise": Trainer(noise=2 / 3),
    "three-quarters-noise": Trainer(noise=3 / 4),
    "four-fifths-noise": Trainer(noise=4 / 5),
    "wide-clip": Trainer(clip=1.5),
    "double-rate": Trainer(rate=2),
    "shuffles": Trainer(shuffles=True),
}


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--dataset", default="digits")
    flags.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    flags.add_argument("--seeds", nargs="+", type=int, default=range(10))
    flags.add_argument("--workers", type=int)
    flags.add_argument("--arrays", action="store_true")
    flags = flags.parse_args()
    data = tfaudit.load_data(flags.dataset)
    for name in flags.faults:
        fault = FAULTS[name]
        model, trainer = (None, fault.on_arrays) if flags.arrays else ("lr", fault.on_model)
        results = [
            tfaudit.audit(model, data, trainer=trainer, seed=seed, workers=flags.workers)
            for seed in flags.seeds
        ]
        verdicts = [result.verdict for result in results]
        models = sorted(result.evidence["models"] for result in results)
        bound = statistics.median(result.epsilon_lower for result in results)
        counts = ", ".join(f"{verdicts.count(v)} {v}" for v in sorted(set(verdicts)))
        caught = sorted(r.scrutiny.noise_caught or -math.inf for r in results if r.passed)
        print(f"{name}: {counts}; models {models}; median ε ≥ {bound:.2f}", *caught, flush=True)


if __name__ == "__main__":
    main()
