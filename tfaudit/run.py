"""Audits DP-SGD: plants canaries, trains many models, and proves a lower bound on ε.

Several values of --epsilon, --noise_multiplier, --l2_norm_clip or --init make a sweep.
Exit status: 0 no violation found, 3 violation or not as claimed, 1 inconclusive or an error,
2 a bad setting, 130 interrupted.
"""

import os
import sys
from typing import Any

import tfaudit
from tfaudit import cli, models
from tfaudit.attacks.base import checked_range
from tfaudit.attacks.registry import ATTACKS, resolve_attack
from tfaudit.audits.designs import choose_attack
from tfaudit.audits.keywords import Keywords, take
from tfaudit.audits.settings import Settings
from tfaudit.audits.training import Training
from tfaudit.data.loading import needs_tensorflow
from tfaudit.errors import SettingError
from tfaudit.trials.folders import DefaultFolder

FLAGS = cli.Flags()
FLAGS.add("dataset", str, "digits", "digits, a TFDS name, or a .npz, .csv or .tsv file.")
FLAGS.add("data_dir", str, None, "Where TFDS keeps its data.")
FLAGS.add("classes", list, None, "The classes to keep, by name or number. By default all.")
FLAGS.add("train_size", int, None, "Records to keep. By default 6,000 from TFDS, else all.")
FLAGS.add("label_column", str, None, "The column of a file that holds the labels.")
FLAGS.add("ignore_columns", list, None, "Columns of a file that are no features, such as an id.")
_DATA_FLAGS = list(FLAGS)

FLAGS.add(
    "model", str, "lr", "lr, fnn, cnn, FILE.keras or FILE.py:FUNCTION; none if trained on arrays."
)
FLAGS.add("frozen", str, None, "Layers in front of lr, fnn or cnn: pretrained, or FILE.keras.")
FLAGS.add_fields(Training)

FLAGS.add("attack", str, None, f"{', '.join(ATTACKS)}, or FILE.py:CLASS. By default pool.")
FLAGS.add("tune", bool, None, "Tune ClipBKD on calibration trials. --notune gives the paper's.")
FLAGS.add("canaries", int, None, "How many canaries join a model, or a one-run attack plants.")
FLAGS.add("valid_range", list, None, "LOW,HIGH that a poison's values stay within.")
FLAGS.add_fields(Settings, init=list)


def audit(command: str) -> object:
    # Everything that can be refused without data or TensorFlow is refused first.
    given = FLAGS.flag_values_dict()
    for name in ("l2_norm_clip", "noise_multiplier", "epsilon", "valid_range", "poison_size"):
        given[name] = FLAGS.numbers(name, int if name == "poison_size" else float)
    inits = given.pop("init") or [Settings.init]
    starts = [take(Settings, given | {"init": init}) for init in inits]
    audits = len(starts) * len(take(Training, given).unsized(starts[0]))
    if FLAGS.model != "none":
        models.require_source("--model", FLAGS.model)
    elif not FLAGS.trainer:
        raise SettingError("--model=none needs a --trainer that takes arrays.")
    if FLAGS.frozen and FLAGS.model not in models.MODELS:
        raise SettingError(
            "--frozen goes in front of lr, fnn or cnn. Freeze your own model's layers in it."
        )
    if ":" in (FLAGS.attack or "") or needs_tensorflow(
        FLAGS.dataset
    ):  # Its file may import TensorFlow.
        cli.import_tensorflow_quietly()
    options = {"tune": FLAGS.tune, "count": FLAGS.canaries, "valid_range": given["valid_range"]}
    options = {name: value for name, value in options.items() if value is not None}
    attack = FLAGS.attack and resolve_attack(FLAGS.attack, **options)
    checked_range(given["valid_range"])

    data = tfaudit.load_data(**{name: given[name] for name in _DATA_FLAGS})
    attack = choose_attack(attack or None, data, starts, **options)
    if model := None if FLAGS.model == "none" else FLAGS.model:
        cli.import_tensorflow_quietly()
    if frozen := FLAGS.frozen:
        if frozen == "pretrained":
            frozen = tfaudit.pretrained_layers(FLAGS.data_dir, verbose=True)
        model = tfaudit.model_builder(FLAGS.model, data.x.shape[1:], len(data.classes), frozen)
    given["output_dir"] = FLAGS.output_dir or DefaultFolder.named_after(FLAGS.dataset)
    keywords: Any = {name: given[name] for name in given.keys() & Keywords.__annotations__}
    keywords |= {"poison": attack, "progress": True, "command": command}
    if audits > 1:
        report: object = tfaudit.sweep(model, data, inits=inits, **keywords)
    else:
        report = tfaudit.audit(model, data, init=inits[0], **keywords)
    FLAGS.output_dir = os.fspath(given["output_dir"])
    print(file=sys.stderr)
    return report


if __name__ == "__main__":
    cli.run("tfaudit.run", __doc__, FLAGS, audit)
