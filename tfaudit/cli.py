"""What the commands share: flags in, one clear line on an error, and the exit status."""

import dataclasses
import importlib
import io
import logging
import os
import shlex
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn, get_args, get_origin

from absl import flags

from tfaudit.audits.verdicts import ACCUSING, EXIT_STATUS, NO_VIOLATION
from tfaudit.errors import SettingError, TfauditError
from tfaudit.trials.pools import placement

_INTERRUPTED = 130
_KINDS = {list: "list", bool: "boolean", int: "integer", float: "float", str: "string"}


class Flags(flags.FlagValues):
    """The flags of one command."""

    def add(self, name: str, kind: type, default: object, about: str) -> None:
        define = getattr(flags, f"DEFINE_{_KINDS[kind]}")
        if kind in (list, str):  # As it would be typed.
            default = str(getattr(default, "name", default)) if default else None
        define(name, default, about, flag_values=self)

    def add_fields(self, settings: type, **kinds: type) -> None:
        """One for each field of a dataclass, of the kind that its type suggests."""
        for field in dataclasses.fields(settings):
            types = {get_origin(part) or part for part in (field.type, *get_args(field.type))}
            kind = list if Sequence in types else next((k for k in _KINDS if k in types), str)
            self.add(field.name, kinds.get(field.name, kind), field.default, field.metadata["help"])

    def numbers(self, name: str, kind: type[float]) -> list[float] | None:
        """Of a flag that holds numbers with commas between them."""
        given = self[name].value or []
        try:
            return [kind(part) for part in given] or None
        except ValueError:
            what = "whole numbers" if kind is int else "numbers"
            raise SettingError(
                f"--{name} takes {what} with commas between, not {','.join(given)!r}."
            ) from None


def run(
    module: str, about: str | None, values: flags.FlagValues, work: Callable[[str], object]
) -> NoReturn:
    """Parses the flags, and prints what `work(command)` returns."""
    for stream in (sys.stdout, sys.stderr):  # Many encodings lack ε, and a path may be any bytes.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if {"-h", "--help", "-help", "--helpfull"} & set(sys.argv[1:]):
        print(_help(module, about, values))
        sys.exit(0)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for library in ("absl", "tensorflow"):
        logging.getLogger(library).setLevel(logging.ERROR)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if extra := values(sys.argv)[1:]:
            raise SettingError(f"Unexpected argument {extra[0]!r}. Flags look like --name=value.")
        report = work(shlex.join(["python", "-m", module, *sys.argv[1:]]))
    except (flags.Error, TfauditError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, (flags.Error, SettingError)) else 1)
    except KeyboardInterrupt:
        print("\nStopped. Finished trials are kept: the same command goes on.", file=sys.stderr)
        sys.exit(_INTERRUPTED)
    print(getattr(report, "for_terminal", report.__str__)())
    if "output_dir" in values and values.output_dir:
        print(f"\nReport: {os.path.join(values.output_dir, 'report.html')}")
    verdict = getattr(report, "verdict", NO_VIOLATION)
    cut_short = getattr(report, "interrupted", False) and verdict not in ACCUSING
    sys.exit(_INTERRUPTED if cut_short else EXIT_STATUS[verdict])


def _help(module: str, about: str | None, values: flags.FlagValues) -> str:
    lines = [f"usage: python -m {module} [--flag=value …]", "", (about or "").strip(), ""]
    for name in dict.fromkeys(flag.name for flag in map(values.__getitem__, values)):
        flag = values[name]
        default = f" (default: {flag.default_unparsed})" if flag.default else ""
        lines.append(flags.text_wrap(f"--{name:<19} {flag.help}{default}", 100, " " * 24, "  "))
    return "\n".join(lines)


def import_tensorflow_quietly() -> None:
    """With Keras on it, whichever backend is set, and leaving GPU memory for the workers."""
    placement.share_gpu_memory()
    chosen, stderr = os.environ.get("KERAS_BACKEND"), os.dup(2)
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        # Its native libraries print before any log level applies, so silence the stream itself.
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 2)
        importlib.import_module("tensorflow").config.list_physical_devices()
        importlib.import_module("keras")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        del os.environ["KERAS_BACKEND"]
        if chosen is not None:  # Keras has read it. A trainer that takes arrays gets the user's.
            os.environ["KERAS_BACKEND"] = chosen
