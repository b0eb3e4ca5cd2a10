"""What the commands share: flags in, one clear line on an error, and the exit status."""

import contextlib
import hashlib
import importlib
import io
import logging
import os
import shlex
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from absl import flags

from tfaudit.errors import SettingError, TfauditError

EXIT_STATUS = {"no violation found": 0, "violation": 3}


def run(
    module: str, about: str | None, values: flags.FlagValues, work: Callable[[str], Any]
) -> NoReturn:
    """Parses the flags, and prints what `work(command)` returns."""
    for stream in (
        sys.stdout,
        sys.stderr,
    ):  # Many encodings lack ε, and a path may be any bytes.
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
        sys.exit(130)
    print(report)
    if "output_dir" in values and values.output_dir:
        print(f"\nReport: {os.path.join(values.output_dir, 'report.html')}")
    sys.exit(EXIT_STATUS.get(getattr(report, "verdict", "no violation found"), 1))


def _help(module: str, about: str | None, values: flags.FlagValues) -> str:
    lines = [f"usage: python -m {module} [--flag=value …]", "", (about or "").strip(), ""]
    for name in dict.fromkeys(flag.name for flag in map(values.__getitem__, values)):
        flag = values[name]
        default = f" (default: {flag.default_unparsed})" if flag.default else ""
        lines.append(flags.text_wrap(f"--{name:<19} {flag.help}{default}", 100, " " * 24, "  "))
    return "\n".join(lines)


def numbers(values: flags.FlagValues, name: str, kind: type = float) -> list[Any]:
    """A flag that holds numbers with commas between them."""
    given = values[name].value or []
    try:
        return [kind(part) for part in given]
    except ValueError:
        what = "whole numbers" if kind is int else "numbers"
        raise SettingError(
            f"--{name} takes {what} with commas between, not {','.join(given)!r}."
        ) from None


def default_folder(label: str, files: list[str], *identity: Any) -> str:
    """The same settings and files get the same folder, so that a repeated command resumes."""
    stamps = [os.stat(file).st_mtime_ns for file in files if os.path.isfile(file)]
    digest = hashlib.sha256(repr((identity, stamps)).encode()).hexdigest()[:8]
    stem = "".join(c if c.isalnum() else "_" for c in os.path.basename(label))[:40]
    return os.path.join("tfaudit-results", f"{stem}-{digest}")


def import_tensorflow_quietly() -> None:
    """With Keras on it, whichever backend is set, and leaving GPU memory for the workers."""
    from tfaudit.trials.pools import placement

    placement.share_gpu_memory()
    # Its native libraries print before any log level applies, so catch the stream itself.
    with _captured_stderr(), _tensorflow_backend():
        importlib.import_module("tensorflow").config.list_physical_devices()
        importlib.import_module("keras")


@contextlib.contextmanager
def _tensorflow_backend() -> Iterator[None]:
    """Keras reads it once. A trainer that takes arrays inherits the user's own choice."""
    chosen = os.environ.get("KERAS_BACKEND")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        yield
    finally:
        if chosen is None:
            del os.environ["KERAS_BACKEND"]
        else:
            os.environ["KERAS_BACKEND"] = chosen


@contextlib.contextmanager
def _captured_stderr() -> Iterator[None]:
    saved = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
