"""Users' functions: naming one by its file, and telling whether its code has changed."""

from __future__ import annotations

import ast
import dataclasses
import functools
import hashlib
import inspect
import pathlib
import sys
import tokenize
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tfaudit.errors import SettingError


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
    def of(cls, function: Any) -> FileFunction:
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
    module = types.ModuleType("_tfaudit_user_" + hashlib.sha256(path.encode()).hexdigest()[:8])
    module.__file__ = path
    sys.modules[module.__name__] = module
    sys.path.append(str(pathlib.Path(path).parent))
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def loaded(function: Any) -> Any:
    return function.load() if isinstance(function, FileFunction) else function


def label(function: Any) -> str:
    if isinstance(function, FileFunction):
        return f"{pathlib.Path(function.path).name}:{function.name}"
    if isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        return label(function.func)
    return getattr(function, "__name__", type(function).__name__)


def fingerprint(*values: Any) -> str:
    """A digest of data and code, with the helpers and constants that the code names."""
    digest = hashlib.sha256()
    seen: dict[int, Any] = {}

    def add(value: Any) -> None:
        if isinstance(value, (str, bytes, int, float, np.generic, pathlib.PurePath, type(None))):
            digest.update(repr(value).encode())
        elif isinstance(value, np.ndarray):
            digest.update(repr(value.shape).encode())
            digest.update(np.ascontiguousarray(value).data)
        elif id(value) not in seen:
            seen[id(value)] = value
            for part in _parts(value):
                add(part)

    add(values)
    return digest.hexdigest()[:16]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, FileFunction):
        return [
            value.name,
            value.source,
            *_neighbours(pathlib.Path(value.path), value.source, set()),
        ]
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.iscode(value):
        return [value.co_code, value.co_names, value.co_consts]
    if inspect.isfunction(value):
        if "site-packages" in value.__code__.co_filename or value.__module__ == "tfaudit.models":
            return [value.__qualname__]
        named = [value.__globals__.get(name) for name in _names(value.__code__)]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, named, cells]
    # Any other object counts by its class's methods and its plain attributes.
    owner = value if inspect.isclass(value) else type(value)
    plain = [v for v in getattr(value, "__dict__", {}).values() if isinstance(v, (int, float))]
    methods = [method for method in vars(owner).values() if inspect.isfunction(method)]
    library = inspect.ismodule(value) or owner.__module__.split(".")[0] in (
        "keras",
        "tensorflow",
        "torch",
    )
    return [owner.__name__] if library else [owner.__name__, plain, methods]


def _names(code: types.CodeType) -> list[str]:
    inner = [name for const in code.co_consts if inspect.iscode(const) for name in _names(const)]
    return [*code.co_names, *inner]


def _neighbours(path: pathlib.Path, source: str, seen: set[pathlib.Path]) -> list[str]:
    """The sources of the files beside it that a file imports."""
    sources = []
    for node in ast.walk(ast.parse(source)):
        name = node.name if isinstance(node, ast.alias) else getattr(node, "module", None)
        file = path.parent / f"{str(name).replace('.', '/')}.py"
        if name and file not in seen and file.is_file():
            seen.add(file)
            with tokenize.open(file) as stream:
                text = stream.read()
            sources += [text, *_neighbours(file, text, seen)]
    return sources
