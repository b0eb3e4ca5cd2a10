"""Audits DP-SGD: plants a poison, trains many models, and proves a lower bound on ε.

Several values of --epsilon, --noise_multiplier, --l2_norm_clip or --init make a sweep.
Exit status: 0 no violation found, 3 violation, any other an error.
"""

import dataclasses
import itertools
import sys
from typing import Any

from absl import flags

import tfaudit
from tfaudit import cli
from tfaudit.errors import SettingError, require_number
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import NEIGHBOURS
from tfaudit.mechanism.samplers.base import SAMPLERS
from tfaudit.models import MODELS

FLAGS: Any = flags.FlagValues()
_DEFAULT_EPSILON = 4.0
_ATTACKS = ("clipbkd", "backdoor", "canaries", "gradient_canaries", "membership")

_ANY_FOLDER = ("workers", "trial_timeout", "ray_address", "reuse")


def _define(kind: str, name: str, default: Any, *rest: Any) -> None:
    getattr(flags, f"DEFINE_{kind}")(name, default, *rest, flag_values=FLAGS)


_define("string", "dataset", "digits", "digits, a TFDS name, or a .npz, .csv or .tsv file.")
_define("string", "data_dir", None, "Where TFDS keeps its data.")
_define("list", "classes", None, "The classes to keep, by name or number. By default all.")
_define("integer", "train_size", None, "Records to keep. By default 6,000 from TFDS, else all.")
_define("string", "label_column", None, "The column of a file that holds the labels.")
_define("list", "ignore_columns", None, "Columns of a file that are no features, such as an id.")

_define(
    "string",
    "model",
    "lr",
    "lr, fnn, cnn, FILE.keras or FILE.py:FUNCTION; none for a trainer that takes arrays.",
)
_define(
    "string", "frozen", None, "Frozen layers in front of lr, fnn or cnn: pretrained, or FILE.keras."
)
_define("list", "init", "fixed", "The start: fixed, random, known or crafted.")
_define("float", "init_scale", 1.0, "Multiplies the random starting weights.")

_define("integer", "epochs", 24, "Passes over the data.")
_define(
    "integer",
    "batch_size",
    None,
    "The expected batch size. By default 250, or a quarter of fewer than 1,000 records.",
)
_define("float", "learning_rate", 0.15, "The rate of plain SGD.")
_define("list", "l2_norm_clip", "1", "The bound on each example's gradient.")
_define("list", "noise_multiplier", None, "The noise, in clip norms.")
_define(
    "list",
    "epsilon",
    None,
    f"Sets the noise to give this ε. With neither flag, --claimed_epsilon or {_DEFAULT_EPSILON:g}.",
)
_define("float", "delta", 1e-5, "The δ of both bounds.")
_define("enum", "sampling", "poisson", list(SAMPLERS), "How batches are drawn.")

_define("enum", "attack", "clipbkd", _ATTACKS, "The last three need no paired trials.")
_define("boolean", "tune", True, "Tune ClipBKD on calibration trials. --notune gives the paper's.")
_define("list", "poison_size", None, "The sizes to choose from. By default 1,2,4,8.")
_define("integer", "canaries", None, "How many canaries a one-run attack plants.")
_define("list", "valid_range", None, "LOW,HIGH that a poison's values stay within.")
_define("enum", "neighbours", "add", list(NEIGHBOURS), "How the two data sets differ.")
_define("enum", "access", "weights", ("weights", "outputs"), "What the test sees of a model.")
_define("integer", "trials", None, "Models a side in the bound. By default 500.")
_define(
    "integer", "calibration_trials", None, "Models a side and size on which all choices are made."
)
_define("float", "alpha", 0.05, "The chance that the lower bound is wrong.")
_define(
    "float",
    "claimed_epsilon",
    None,
    "The claim, for these neighbours. By default the accountant's.",
)
_define("float", "time_budget", None, "Seconds for the audit. It runs as many trials as fit.")
_define("boolean", "stop_early", False, "Stop once a violation is proven.")
_define("integer", "seed", 0, "All randomness of the audit derives from it.")

_define(
    "string",
    "trainer",
    None,
    "FILE.py:FUNCTION or tf_privacy:NAME. By default the built-in engine.",
)
_define("string", "python", None, "The interpreter that runs the trainer.")
_define(
    "integer",
    "workers",
    None,
    "Processes that train. By default one for each core, where that pays.",
)
_define("float", "trial_timeout", None, "Seconds after which a trainer counts as hung.")
_define("string", "ray_address", None, "The Ray cluster that trains.")

_define(
    "string",
    "output_dir",
    None,
    "Gets the trials, result.json and report.html. By default under tfaudit-results/.",
)
_define(
    "boolean",
    "include_records",
    False,
    "Let the outputs hold the poison and the class names, from which your records can be read.",
)
_define(
    "boolean",
    "reuse",
    None,
    "Go on from stored trials. By default yes, unless they are a finished audit of your own code.",
)


def _attack() -> Any:
    within: Any = {"valid_range": cli.numbers(FLAGS, "valid_range") or None}
    return {
        "clipbkd": lambda: tfaudit.ClipBKD(tune=FLAGS.tune, **within),
        "backdoor": lambda: tfaudit.Backdoor(**within),
        "canaries": lambda: tfaudit.InputCanaries(FLAGS.canaries, **within),
        "gradient_canaries": lambda: tfaudit.GradientCanaries(FLAGS.canaries),
        "membership": lambda: tfaudit.Membership(FLAGS.canaries),
    }[FLAGS.attack]()


def _let_noise_follow_claim() -> None:
    """Noise for another ε would convict a correct trainer, or flatter a broken one."""
    if FLAGS.noise_multiplier or FLAGS.epsilon or FLAGS.claimed_epsilon in (None, _DEFAULT_EPSILON):
        return
    if FLAGS.claimed_epsilon == 0:
        raise SettingError("No noise gives the claimed ε = 0. Set it with --noise_multiplier.")
    require_number("claimed_epsilon", FLAGS.claimed_epsilon)
    FLAGS.epsilon = [repr(FLAGS.claimed_epsilon)]


def _runs() -> list[tuple[DPConfig, float | None]]:
    """Each training run, with the ε to calibrate its noise to once the data's size is known."""
    noises, epsilons = cli.numbers(FLAGS, "noise_multiplier"), cli.numbers(FLAGS, "epsilon")
    if noises and epsilons:
        raise SettingError("Give --noise_multiplier or --epsilon, not both.")
    for epsilon in epsilons:
        require_number("epsilon", epsilon)
    levels = [(noise, None) for noise in noises] or [
        (1.0, e) for e in epsilons or [_DEFAULT_EPSILON]
    ]
    batch_size = 250 if FLAGS.batch_size is None else FLAGS.batch_size
    return [
        (
            DPConfig(clip, noise, batch_size, FLAGS.epochs, FLAGS.learning_rate, FLAGS.sampling),
            epsilon,
        )
        for (noise, epsilon), clip in itertools.product(
            levels, cli.numbers(FLAGS, "l2_norm_clip") or [1.0]
        )
    ]


def _sized(config: DPConfig, epsilon: float | None, records: int) -> DPConfig:
    if FLAGS.batch_size is None:
        config = dataclasses.replace(
            config, batch_size=min(config.batch_size, max(records // 4, 1))
        )
    config = config.for_records(records)
    return (
        tfaudit.calibrate_noise(config, epsilon, FLAGS.delta, FLAGS.neighbours)
        if epsilon
        else config
    )


def _model(data: Any) -> Any:
    if FLAGS.model not in MODELS:
        return None if FLAGS.model == "none" else FLAGS.model
    frozen = (
        tfaudit.pretrained_layers(FLAGS.data_dir, verbose=True)
        if FLAGS.frozen == "pretrained"
        else FLAGS.frozen
    )
    return tfaudit.model_builder(FLAGS.model, data.x.shape[1:], len(data.classes), frozen)


def _announce(data: Any, configs: list[DPConfig]) -> None:
    noise, clip = (
        ", ".join(dict.fromkeys(f"{getattr(config, name):.3g}" for config in configs))
        for name in ("noise_multiplier", "l2_norm_clip")
    )
    start, access = f"start {', '.join(FLAGS.init or ['fixed'])}", FLAGS.access
    training = f"{FLAGS.model} by {FLAGS.trainer or 'plain SGD'} on cross-entropy"
    if FLAGS.model == "none":
        start, access, training = "the trainer's own start", "outputs", FLAGS.trainer
    labels = f", labels from {data.label_column!r}" if data.label_column else ""
    print(
        f"Data      {FLAGS.dataset}: {len(data.x):,} records of shape {data.x.shape[1:]}, "
        f"{len(data.classes)} classes{labels}\n"
        f"Training  {training}, {FLAGS.epochs} epochs, "
        f"{FLAGS.sampling} batches of {configs[0].batch_size}, "
        f"rate {FLAGS.learning_rate:g}, clip {clip}, noise {noise}\n"
        f"Attack    {FLAGS.attack}, neighbours {FLAGS.neighbours}, {start}, "
        f"access to {access}, α {FLAGS.alpha:g}, δ {FLAGS.delta:g}, seed {FLAGS.seed}\n",
        flush=True,
    )


def _default_folder(given: dict[str, Any], trainer: Any) -> str:
    """Other trials or other code get another folder: a trial run must not weaken the real one."""
    from tfaudit.trials.digests import fingerprint

    same = {k: v for k, v in given.items() if k not in _ANY_FOLDER}
    if not same["ignore_columns"]:  # A flag that is unset must not move stored trials out of reach.
        del same["ignore_columns"]
    files = [FLAGS.dataset, FLAGS.model.rpartition(":")[0] or FLAGS.model, FLAGS.frozen or ""]
    return cli.default_folder(FLAGS.dataset, files, same, fingerprint(trainer))


def audit(command: str) -> Any:
    from tfaudit.audits.settings import Settings
    from tfaudit.data.loading import needs_tensorflow

    # Everything that can be refused without data or TensorFlow is refused first.
    _let_noise_follow_claim()
    given, runs = FLAGS.flag_values_dict(), _runs()
    settings = {field.name: given[field.name] for field in dataclasses.fields(Settings)}
    settings["poison_size"] = cli.numbers(FLAGS, "poison_size", int) or None
    inits = settings.pop("init") or ["fixed"]
    for init in inits:
        checked = Settings(**settings, init=init)
    if (
        FLAGS.model not in (*MODELS, "none")
        and not FLAGS.model.endswith(".keras")
        and ".py:" not in FLAGS.model
    ):
        raise SettingError(
            f"--model must be lr, fnn, cnn, FILE.keras or FILE.py:FUNCTION, not {FLAGS.model!r}."
        )
    if FLAGS.model == "none" and not FLAGS.trainer:
        raise SettingError("--model=none needs a --trainer that takes arrays.")
    if FLAGS.frozen and FLAGS.model not in MODELS:
        raise SettingError(
            "--frozen goes in front of lr, fnn or cnn. Freeze your own model's layers in it."
        )
    attack = _attack()

    if needs_tensorflow(FLAGS.dataset):
        cli.import_tensorflow_quietly()
    options = ("classes", "train_size", "label_column", "ignore_columns", "data_dir")
    data = tfaudit.load_data(FLAGS.dataset, **{name: given[name] for name in options})
    configs = [_sized(*run, len(data.x)) for run in runs]
    _announce(data, configs)
    if FLAGS.model != "none":
        cli.import_tensorflow_quietly()
    FLAGS.output_dir = FLAGS.output_dir or _default_folder(given, checked.trainer)
    settings |= {
        "output_dir": FLAGS.output_dir,
        "poison": attack,
        "progress": True,
        "command": command,
    }
    if len(configs) * len(inits) > 1:
        report: Any = tfaudit.sweep(_model(data), data, None, configs, inits=inits, **settings)
    else:
        report = tfaudit.audit(_model(data), data, None, configs[0], init=inits[0], **settings)
    print(file=sys.stderr)
    return report


if __name__ == "__main__":
    cli.run("tfaudit.run", __doc__, FLAGS, audit)
