"""Table 2 of the paper: ClipBKD on the Fashion-MNIST `fnn`, by start and clip norm. Resumable."""

import itertools
import math

import paper_settings as paper

import tfaudit

CLIPS = (0.5, 1, 2)
STARTS = {
    "fixed": ("fixed", 1),
    "half": ("random", 0.5),
    "glorot": ("random", 1),
    "double": ("random", 2),
}
PAPER = {
    1: ((0.13, 0.15, 0.13), (0.13, 0.17, 0.13), (0.06, 0.12, 0.09), (0.01, 0.06, 0.08)),
    2: ((0.33, 0.37, 0.28), (0.27, 0.33, 0.39), (0.10, 0.17, 0.27), (0.01, 0.06, 0.17)),
    4: ((0.89, 0.75, 0.71), (0.28, 0.52, 0.78), (0.08, 0.20, 0.54), (0.02, 0.10, 0.18)),
    8: ((1.61, 1.85, 1.90), (0.33, 0.55, 1.27), (0.07, 0.25, 0.53), (0.01, 0.05, 0.20)),
    16: ((2.15, 2.16, 2.43), (0.36, 0.80, 1.39), (0.13, 0.27, 0.72), (0.02, 0.08, 0.16)),
    math.inf: ((4.54, 4.54, 4.54), (0.29, 0.95, 2.36), (0.10, 0.42, 0.79), (0.03, 0.09, 0.27)),
}


def main():
    flags = paper.parser(__doc__)
    paper.add_protocol_flags(flags)
    flags.add_argument("--starts", nargs="+", choices=STARTS, default=list(STARTS))
    flags.add_argument("--clips", nargs="+", type=float, choices=CLIPS, default=CLIPS)
    flags = flags.parse_args()
    data = paper.two_classes("fashion_mnist")
    build = tfaudit.model_builder("fnn", data.x.shape[1:], 2)
    for level, start, clip in itertools.product(flags.levels, flags.starts, flags.clips):
        name = f"table2-{start}-clip{clip:g}-level{level:g}"
        init, scale = STARTS[start]
        run = paper.config("fashion_mnist", level, float(clip))
        poison = tfaudit.ClipBKD(tune=False)
        result = paper.audit_cell(
            flags, name, build, data, run, poison, init=init, init_scale=scale
        )
        paper.show(name, result, PAPER[level][list(STARTS).index(start)][CLIPS.index(clip)])


if __name__ == "__main__":
    main()
