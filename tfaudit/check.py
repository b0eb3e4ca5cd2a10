"""Checks that a trainer is the DP-SGD that it claims to be, and names what is wrong.

Exit status: 0 no leak found, 3 a leak, any other an error or an inconclusive check.
"""

import tfaudit
from tfaudit import cli
from tfaudit.mechanism.samplers.base import SAMPLERS

DEFAULTS = tfaudit.check_trainer.__kwdefaults__ or {}
FLAGS = cli.Flags()
FLAGS.add("trainer", str, None, "FILE.py:FUNCTION, called as train(model, loss, x, y, config).")
FLAGS.add("python", str, None, "The interpreter that runs the trainer.")
FLAGS.add(
    "sampling", str, DEFAULTS["sampling"], f"What the trainer claims: {' or '.join(SAMPLERS)}."
)
FLAGS.add("alpha", float, DEFAULTS["alpha"], "The chance of any false finding.")
FLAGS.add(
    "trial_timeout", float, DEFAULTS["trial_timeout"], "Seconds after which a probe counts as hung."
)
FLAGS.add("output_dir", str, None, "Gets result.json and report.html.")


def check(command: str) -> object:
    if FLAGS.trainer is None:
        raise tfaudit.SettingError("Name the trainer to check: --trainer=FILE.py:FUNCTION.")
    return tfaudit.check_trainer(**FLAGS.flag_values_dict(), command=command)


if __name__ == "__main__":
    cli.run("tfaudit.check", __doc__, FLAGS, check)
