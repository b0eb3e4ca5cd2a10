"""The strongest assumption-free bounds on the paper's Fashion-MNIST `fnn`. Resumable."""

import paper_settings as paper

import tfaudit

PAPERS_BEST = {1: 0.17, 2: 0.39, 4: 0.89, 8: 1.90, 16: 2.43}
TRIALS = {1: 1000, 2: 1000, 4: 2500, 8: 8000, 16: 10_000}
# At little noise one record is plain enough, and more would only divide the bound.
SIZES = {1: (4, 8), 2: (2, 4), 4: (1, 2), 8: (1,), 16: (1,)}


def main():
    flags = paper.parser(__doc__)
    flags.set_defaults(levels=list(TRIALS))
    flags.add_argument("--start", choices=("crafted", "known"), default="crafted")
    flags = flags.parse_args()
    data = paper.two_classes("fashion_mnist")
    build = tfaudit.model_builder("fnn", data.x.shape[1:], 2)

    def audit(name, level, **settings):
        folder = flags.output_dir / f"{name}-seed{flags.seed}"
        run = paper.config("fashion_mnist", level)
        settings |= {"alpha": 0.01, "stop_early": False, "seed": flags.seed, "output_dir": folder}
        return tfaudit.audit(build, data.x, data.y, run, **settings)

    if flags.start == "known":
        known = audit(
            "known-start",
            4,
            poison=tfaudit.ClipBKD(),
            init="known",
            neighbours="replace",
            trials=500,
        )
        paper.show("ε_th=4, known Glorot start, replace", known, 0.20)
        return
    for level in flags.levels:
        result = audit(
            f"crafted-{level:g}",
            level,
            poison=tfaudit.ClipBKD(tune=False),
            init="crafted",
            neighbours="flip",
            trials=TRIALS[level],
            poison_size=SIZES[level],
        )
        paper.show(f"ε_th={level:g}, crafted start, flip", result, PAPERS_BEST[level])


if __name__ == "__main__":
    main()
