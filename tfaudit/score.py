"""Turns a file of scores from elsewhere into a lower bound on ε, and a report.

A .csv or .tsv file has a row for each model, with the columns `score` and `poisoned` (1 or 0).
An .npz file has the arrays `scores_with` and `scores_without`. Higher means "poison present".
Exit status: 0 no violation found, 3 violation, any other an error.
"""

import tfaudit
from tfaudit import cli
from tfaudit.data.files import read_scores
from tfaudit.trials.digests import fingerprint
from tfaudit.trials.folders import DefaultFolder

DEFAULTS = tfaudit.audit_scores.__kwdefaults__ or {}
FLAGS = cli.Flags()
FLAGS.add("scores", str, None, "The file of scores.")
FLAGS.add("claimed_epsilon", float, None, "The claim to test.")
FLAGS.add("alpha", float, DEFAULTS["alpha"], "The chance that the bound is wrong.")
FLAGS.add("delta", float, DEFAULTS["delta"], "The δ of the claim.")
FLAGS.add("group_size", int, DEFAULTS["group_size"], "In how many records the data sets differ.")
FLAGS.add("threshold", float, None, "One that was chosen without these scores.")
FLAGS.add("output_dir", str, None, "Gets result.json and report.html.")


def score(command: str) -> object:
    if FLAGS.scores is None:
        raise tfaudit.SettingError("Name the file of scores: --scores=FILE.")
    sides, stem = read_scores(FLAGS.scores), DefaultFolder.named_after(FLAGS.scores).path
    FLAGS["output_dir"].value = FLAGS.output_dir or f"{stem}-{fingerprint(command, sides)[:8]}"
    options = FLAGS.flag_values_dict()
    del options["scores"]
    return tfaudit.audit_scores(*sides, **options, command=command)


if __name__ == "__main__":
    cli.run("tfaudit.score", __doc__, FLAGS, score)
