"""Runs many commands in one process, so that TensorFlow loads once.

It reads a JSON list of argument lists, as they follow `python`, and writes each exit status and
output to outcomes.json. A script is only imported and made to parse its flags.
"""

import argparse
import contextlib
import io
import json
import pathlib
import runpy
import sys
import traceback
from unittest import mock

from tfaudit.data import catalogue

_load_tfds, _parse_args = catalogue.load_tfds, argparse.ArgumentParser.parse_args


def few_images(name, data_dir, classes, size):
    """No flag shrinks pretraining."""
    return _load_tfds(name, data_dir, classes, min(size, 128))


def parse_and_exit(parser):
    _parse_args(parser)
    sys.exit(0)


def run(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv, script = arguments, pathlib.Path(arguments[0])
        has_flags = len(arguments) > 1 or "parse_args()" in script.read_text()
        with (
            mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
            mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_exit),
        ):
            runpy.run_path(str(script), run_name="__main__" if has_flags else None)


def outcome(arguments):
    output, status = io.StringIO(), 0
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            run(arguments)
        except SystemExit as end:
            status = end.code
        except Exception:
            status = traceback.format_exc()
    return status, output.getvalue()


if __name__ == "__main__":
    catalogue.load_tfds = few_images
    outcomes = [outcome(arguments) for arguments in json.load(sys.stdin)]
    pathlib.Path("outcomes.json").write_text(json.dumps(outcomes))
