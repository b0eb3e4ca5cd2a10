"""Turns a file of scores from elsewhere into a lower bound on ε, and a report.

A .csv or .tsv file has a row for each model, with the columns `score` and `poisoned` (1 or 0).
An .npz file has the arrays `scores_with` and `scores_without`. Higher means "poison present".
Exit status: 0 no violation found, 3 violation, any other an error.
"""

from typing import Any

from absl import flags

import tfaudit
from tfaudit import cli

FLAGS: Any = flags.FlagValues()
flags.DEFINE_string("scores", None, "The file of scores.", FLAGS)
flags.DEFINE_float("claimed_epsilon", None, "The claim to test.", flag_values=FLAGS)
flags.DEFINE_float("alpha", 0.05, "The chance that the bound is wrong.", flag_values=FLAGS)
flags.DEFINE_float("delta", 1e-5, "The δ of the claim.", flag_values=FLAGS)
flags.DEFINE_integer(
    "group_size", 1, "In how many records the data sets differ.", flag_values=FLAGS
)
flags.DEFINE_float(
    "threshold", None, "One that was chosen without these scores.", flag_values=FLAGS
)
flags.DEFINE_string("output_dir", None, "Gets result.json and report.html.", FLAGS)


def score(command: str) -> Any:
    if FLAGS.scores is None:
        raise tfaudit.SettingError("Name the file of scores: --scores=FILE.")
    from tfaudit.data.files import read_scores

    FLAGS.output_dir = FLAGS.output_dir or cli.default_folder(FLAGS.scores, [FLAGS.scores], command)
    options = FLAGS.flag_values_dict()
    return tfaudit.audit_scores(*read_scores(options.pop("scores")), **options, command=command)


if __name__ == "__main__":
    cli.run("tfaudit.score", __doc__, FLAGS, score)
