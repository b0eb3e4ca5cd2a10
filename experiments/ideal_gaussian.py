"""One-run bounds on an ideal Gaussian mechanism with ε = 4.38, and the time that bounds take."""

import time

import numpy as np

import tfaudit


def one_run(canaries, seed, alpha):
    rng = np.random.default_rng(seed)
    coins = rng.random(canaries) < 0.5
    return tfaudit.one_run_bounds(
        coins + rng.normal(size=canaries), coins, alpha, independent_noise=True
    )


def main():
    for alpha in (0.05, 0.01):
        runs = [one_run(10_000, seed, alpha) for seed in range(400)]
        for name in runs[0]:
            values = np.array([run[name] for run in runs])
            print(
                f"α={alpha}  {name:26} median {np.median(values):.3f}  "
                f"above 4.377 in {np.mean(values > 4.377):.1%}"
            )
    began = time.perf_counter()
    one_run(10**6, 0, 0.05)
    print(f"All three on a million canaries: {time.perf_counter() - began:.2f} s")
    scores, began = (
        np.random.default_rng(0).normal([[1], [0]], size=(2, 10**6)),
        time.perf_counter(),
    )
    tfaudit.epsilon_lower_bound(*scores)
    print(f"epsilon_lower_bound on a million scores a side: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
