"""Tells whether data or a user's code has changed since trials were stored."""

import ast
import functools
import hashlib
import inspect
import itertools
import json
import pathlib
import sys
import sysconfig
import types
import zipfile

import numpy as np

from tfaudit.trials.functions import FileFunction


def fingerprint(*values: object) -> str:
    """A digest of data and code, with the helpers and constants that the code names."""
    digest = hashlib.sha256()
    seen: dict[int, object] = {}

    def add(value: object) -> None:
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


def secret_of(x: np.ndarray, y: np.ndarray) -> bytes:
    """A key that only a holder of all the records can compute. Their fingerprint does not tell."""
    digest = hashlib.sha256(b"secret")
    for array in (x, y):
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def layers_digest(file: str) -> str:
    """A digest of what a .keras file computes with its weights: its layers and vocabularies."""

    def lasting(entry: dict[str, object]) -> dict[str, object]:
        return {k: v for k, v in entry.items() if k not in ("shared_object_id", "compile_config")}

    if not zipfile.is_zipfile(file):  # Keras also loads .h5 files and folders.
        path = pathlib.Path(file)
        return fingerprint(
            [part.read_bytes() for part in sorted([path, *path.rglob("*")]) if part.is_file()]
        )
    with zipfile.ZipFile(file) as archive:
        layers = json.loads(archive.read("config.json"), object_hook=lasting)
        assets = [name for name in sorted(archive.namelist()) if name.startswith("assets/")]
        return fingerprint(json.dumps(layers), list(map(archive.read, assets)))


def _parts(value: object) -> list[object]:
    if isinstance(value, FileFunction):
        return [value.name, value.source, _sources(pathlib.Path(value.path), set())]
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
        if _is_library(value.__code__.co_filename) or value.__module__ == "tfaudit.models":
            return [value.__qualname__, getattr(value, "__wrapped__", None)]
        named = [value.__globals__.get(name) for name in _names(value.__code__)]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, named, cells]
    if inspect.ismodule(value):
        file = getattr(value, "__file__", None) or ""
        own = (
            file.endswith(".py")
            and not _is_library(file)
            and not value.__name__.startswith("tfaudit")
        )
        return [*_sources(pathlib.Path(file), set())] if own else [value.__name__]
    # Any other object counts by what it wraps, as a tf.function does, or by its class's methods.
    owner, attributes = (
        value if inspect.isclass(value) else type(value),
        getattr(value, "__dict__", {}),
    )
    if _is_library(getattr(sys.modules.get(owner.__module__), "__file__", None) or ""):
        return [owner.__name__, attributes.get("__wrapped__")]
    methods = [method for method in vars(owner).values() if inspect.isfunction(method)]
    constants = [
        constant
        for name, constant in attributes.items()
        # Keras's classes hold their own address, wherever it is installed.
        if isinstance(constant, (int, float, str)) and name != "_api_export_symbol_id"
    ]
    return [owner.__name__, methods, constants]


def _is_library(file: str) -> bool:
    path = pathlib.PurePath(file)
    installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    return bool(installed) or path.is_relative_to(sysconfig.get_path("stdlib"))


def _names(code: types.CodeType) -> list[str]:
    inner = [name for const in code.co_consts if inspect.iscode(const) for name in _names(const)]
    return [*code.co_names, *inner]


def _sources(
    file: pathlib.Path, seen: set[pathlib.Path], root: pathlib.Path | None = None
) -> list[bytes]:
    """A file, and all that it imports from beside it or from beside the first file."""
    if file in seen or not file.is_file():
        return []
    seen.add(file)
    sources, root = [file.read_bytes()], root or file.parent
    for node in ast.walk(ast.parse(sources[0])):
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            for folder, depth in itertools.product((root, file.parent), range(len(parts))):
                stem = folder.joinpath(*parts[: depth + 1])
                for candidate in (stem.with_suffix(".py"), stem / "__init__.py"):
                    sources += _sources(candidate, seen, root)
    return sources
