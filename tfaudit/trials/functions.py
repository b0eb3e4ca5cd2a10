"""Users' functions: named by their file, so that they load only where they run."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import os
import pathlib
import sys
import tokenize
import types
from collections.abc import Callable, Iterator
from typing import Any

from tfaudit.errors import SettingError
from tfaudit.internals import cause_of


@dataclasses.dataclass(frozen=True)
class FileFunction:
    """A function in a file. The file runs only where the function is called, so it may import
    packages that exist only there."""

    path: str
    name: str
    source: str = dataclasses.field(repr=False)

    @classmethod
    def parse(cls, reference: str) -> FileFunction:
        """From `FILE.py:FUNCTION`."""
        file, _, name = reference.rpartition(":")
        if not file.endswith(".py") or not name.isidentifier():
            raise SettingError(f"Expected FILE.py:FUNCTION, not {reference!r}.")
        path = pathlib.Path(file).expanduser().resolve()
        try:
            with tokenize.open(path) as stream:
                source = stream.read()
            tree = ast.parse(source, file)
        except (OSError, SyntaxError, UnicodeError) as error:
            raise SettingError(f"Cannot read {file}: {error}") from None
        mentioned = {
            getattr(node, key, None) for node in ast.walk(tree) for key in ("name", "id", "asname")
        }
        if not mentioned & {name, "*"}:
            raise SettingError(f"{file} defines no {name}.")
        return cls(str(path), name, source)

    @classmethod
    def of(cls, function: object) -> FileFunction:
        name = getattr(function, "__qualname__", "")
        file = inspect.getsourcefile(function) if inspect.isfunction(function) else None
        if not file or not name.isidentifier() or not pathlib.Path(file).is_file():
            raise SettingError(
                f"Another interpreter needs a top-level function of a file, not {function!r}."
            )
        return cls.parse(f"{file}:{name}")

    def load(self) -> Callable[..., Any]:
        function = getattr(_run_file(self.path, self.source), self.name, None)
        if not callable(function):
            raise SettingError(f"{self.path} has no function {self.name}.")
        return function

    def __call__(self, *args: Any) -> Any:
        return self.load()(*args)


@functools.cache
def _run_file(path: str, source: str) -> types.ModuleType:
    module = types.ModuleType("_tfaudit_user_" + hashlib.sha256(os.fsencode(path)).hexdigest()[:8])
    module.__file__ = path
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(pathlib.Path(path).parent))  # First, as when Python runs the file.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns whatever a user's code raises into one line."""
    try:
        yield
    except SettingError:
        raise
    except Exception as error:
        line = (cause_of(error).splitlines() or [""])[0]
        raise SettingError(f"{what}: {type(error).__name__}: {line}") from error


def loaded(function: Any) -> Any:
    return function.load() if isinstance(function, FileFunction) else function


def label(function: object) -> str:
    if isinstance(function, FileFunction):
        return f"{pathlib.Path(function.path).name}:{function.name}"
    if isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        return label(function.func)
    return getattr(function, "__name__", type(function).__name__)
