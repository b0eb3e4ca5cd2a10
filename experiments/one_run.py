"""One-run audits with gradient canaries, of a CNN on CIFAR-10, at claims of 1, 2, 4 and 8."""

import keras
import paper_settings as paper
from keras import layers

import tfaudit


def build_cnn():
    return keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            layers.Rescaling(4.0, -2.0),
            layers.Conv2D(16, 3, 2, "same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dense(256, "relu"),
            layers.Dense(10),
        ]
    )


def main():
    flags = paper.parser(__doc__)
    flags.set_defaults(levels=[1, 2, 4, 8])
    flags.add_argument("--init", choices=("crafted", "fixed"), default="crafted")
    flags = flags.parse_args()
    data = tfaudit.load_data("cifar10", train_size=10_000)
    run = tfaudit.DPConfig(batch_size=2500, epochs=30, learning_rate=1.0, records=len(data.x))
    for claim in flags.levels:
        config = tfaudit.calibrate_noise(run, claim)
        result = tfaudit.audit(
            build_cnn,
            data,
            None,
            config,
            poison=tfaudit.GradientCanaries(),
            init=flags.init,
            alpha=0.01,
            seed=flags.seed,
            output_dir=flags.output_dir / f"one-run-{flags.init}-{claim:g}-seed{flags.seed}",
        )
        figures = "  ".join(f"{name} {value:.3f}" for name, value in result.curve_based.items())
        print(
            f"claim {claim:g}  noise {config.noise_multiplier:.2f}  "
            f"measured {result.epsilon_lower:.3f}  "
            f"{figures}  {result.evidence['canaries']} canaries  accuracy {result.accuracy:.2f}  "
            f"{result.training_seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
