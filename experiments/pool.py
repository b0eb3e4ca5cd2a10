"""The pool's bounds, and the other attacks' beside them. Each audit resumes from its folder."""

import argparse
import pathlib
import statistics

import numpy as np

import tfaudit


def table():
    """Ten features, and two classes."""
    from sklearn.datasets import make_classification

    x, y = make_classification(2000, 10, n_informative=6, n_redundant=0, random_state=0)
    return (x - x.mean(0)) / np.std(x, 0), y


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--dataset", default="digits", help='As for an audit, or "table".')
    flags.add_argument("--classes", nargs="+", type=int)
    flags.add_argument("--model", default="lr")
    flags.add_argument("--attacks", nargs="+", default=["default"])
    flags.add_argument("--epsilons", nargs="+", type=float, default=[4])
    flags.add_argument("--access", default="weights")
    flags.add_argument("--trials", type=int)
    flags.add_argument("--seeds", nargs="+", type=int, default=range(3))
    flags.add_argument("--output_dir", type=pathlib.Path, default="tfaudit-results/pool")
    flags = flags.parse_args()
    data = (
        table()
        if flags.dataset == "table"
        else (tfaudit.load_data(flags.dataset, classes=flags.classes),)
    )
    source = "".join(map(str, [flags.dataset, *(flags.classes or ())]))
    for attack in flags.attacks:
        for epsilon in flags.epsilons:
            name = f"{source}-{flags.model}-{attack}-{epsilon:g}-{flags.access}"
            results = [
                tfaudit.audit(
                    flags.model,
                    *data,
                    poison=None if attack == "default" else attack,
                    epsilon=epsilon,
                    access=flags.access,
                    trials=flags.trials,
                    seed=seed,
                    output_dir=flags.output_dir / f"{name}-seed{seed}",
                )
                for seed in flags.seeds
            ]
            bounds = [result.epsilon_lower for result in results]
            print(f"{name}: median {statistics.median(bounds):.2f}")
            for result in results:
                print(
                    f"  {result.epsilon_lower:.2f} from {result.models_trained} models in "
                    f"{result.training_seconds:.0f} s; {result.verdict}; accuracy "
                    f"{result.accuracy:.3f} ({result.evidence.get('clean_accuracy')}); would "
                    f"catch {result.scrutiny.noise_caught}, {result.scrutiny.shuffling_caught}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
