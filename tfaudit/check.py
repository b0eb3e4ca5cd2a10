"""Checks that a trainer is the DP-SGD that it claims to be, and names what is wrong.

Exit status: 0 no leak found, 3 a leak, any other an error or an inconclusive check.
"""

from absl import flags

import tfaudit
from tfaudit import cli
from tfaudit.mechanism.samplers.base import SAMPLERS

FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "trainer", None, "FILE.py:FUNCTION, called as train(model, loss, x, y, config).", FLAGS
)
flags.DEFINE_string("python", None, "The interpreter that runs the trainer.", FLAGS)
flags.DEFINE_enum(
    "sampling", "poisson", list(SAMPLERS), "The sampling that the trainer claims.", FLAGS
)
flags.DEFINE_float("alpha", 1e-6, "The chance of any false finding.", flag_values=FLAGS)
flags.DEFINE_float(
    "trial_timeout", 120, "Seconds after which a probe counts as hung.", flag_values=FLAGS
)
flags.DEFINE_string("output_dir", None, "Gets result.json and report.html.", FLAGS)


def check(command: str) -> object:
    if FLAGS.trainer is None:
        raise tfaudit.SettingError("Name the trainer to check: --trainer=FILE.py:FUNCTION.")
    return tfaudit.check_trainer(**FLAGS.flag_values_dict(), command=command)


if __name__ == "__main__":
    cli.run("tfaudit.check", __doc__, FLAGS, check)
