"""Figure 2 of the paper: each attack's bound at each noise level, from a random start. Resumable.

CIFAR-10 runs on pretrained frozen layers. `--wide` takes their 1,024 convolutional features, as
many as the paper's net has, in place of the last 64. For Purchase-100 or other tabular data,
pass `--data tabular --file FILE`.
"""

import functools
import itertools

import keras
import paper_settings as paper

import tfaudit

ATTACKS = {
    "clipbkd": tfaudit.ClipBKD(tune=False),
    "backdoor": tfaudit.Backdoor(),
    "membership": tfaudit.Membership(),
}
# Read off the paper's plot.
PAPER = {
    ("fashion_mnist", "lr", "clipbkd"): (0.10, 0.18, 0.21, 0.23, 0.27, 0.23),
    ("fashion_mnist", "fnn", "clipbkd"): (0.12, 0.17, 0.20, 0.25, 0.27, 0.42),
    ("cifar10", "lr", "clipbkd"): (0.11, 0.19, 0.39, 0.65, 0.76, 1.6),
    ("cifar10", "fnn", "clipbkd"): (0.07, 0.26, 0.33, 0.48, 0.41, 1.7),
    ("fashion_mnist", "lr", "backdoor"): (0.02, 0.05, 0.04, 0.07, 0.11, 0.09),
    ("fashion_mnist", "fnn", "backdoor"): (0.03, 0.05, 0.07, 0.09, 0.09, 0.07),
}
TABULAR_L2 = {"lr": 1e-5, "fnn": 1e-4}


def with_l2(build_model, strength):
    model = build_model()
    for layer in model.layers[1:]:
        layer.kernel.regularizer = keras.regularizers.L2(strength)
    return model


def frozen_layers(flags):
    path = tfaudit.pretrained_layers()
    if not flags.wide:
        return path
    net, path = keras.models.load_model(path), flags.output_dir / "wide.keras"
    cut = [type(layer) for layer in net.layers].index(keras.layers.Flatten)
    flags.output_dir.mkdir(parents=True, exist_ok=True)
    keras.Sequential([keras.Input(net.input_shape[1:]), *net.layers[: cut + 1]]).save(path)
    return path


@functools.cache
def load(name, file):
    if name != "tabular":
        return paper.two_classes(name)
    data = tfaudit.load_data(file)
    return data.select(None, min(len(data.x), 10_000))


def main():
    flags = paper.parser(__doc__)
    paper.add_protocol_flags(flags)
    images = ["fashion_mnist", "cifar10"]
    flags.add_argument("--data", nargs="+", choices=[*images, "tabular"], default=images)
    flags.add_argument("--file", help="the tabular data: .npz, .csv or .tsv")
    flags.add_argument("--wide", action="store_true", help="1,024 frozen features for CIFAR-10")
    flags.add_argument("--models", nargs="+", choices=TABULAR_L2, default=list(TABULAR_L2))
    flags.add_argument("--attacks", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    parser, flags = flags, flags.parse_args()
    if "tabular" in flags.data and not flags.file:
        parser.error("--data tabular needs --file")
    for cell in itertools.product(flags.data, flags.models, flags.attacks, flags.levels):
        name, model, attack, level = cell
        data = load(name, flags.file)
        frozen = frozen_layers(flags) if name == "cifar10" else None
        build = tfaudit.model_builder(model, data.x.shape[1:], len(data.classes), frozen)
        if name == "tabular":
            build = functools.partial(with_l2, build, TABULAR_L2[model])
        wide = "-wide" * bool(frozen and flags.wide)
        label = f"figure2-{name}{wide}-{model}-{attack}-level{level:g}"
        run = paper.config(name, level)
        result = paper.audit_cell(flags, label, build, data, run, ATTACKS[attack], init="random")
        paper.show(label, result, PAPER.get(cell[:3], "-" * 6)[paper.LEVELS.index(level)])


if __name__ == "__main__":
    main()
