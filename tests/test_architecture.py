"""Imports run one way, experiments use public names, and the docs' examples work."""

import ast
import pathlib
import re
import subprocess
import sys

import pytest

import tfaudit
from tfaudit.mechanism.neighbours import NEIGHBOURS
from tfaudit.mechanism.samplers.base import SAMPLERS

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# A module imports from its own package and from rows below it.
ROWS = [
    "run check score pretrain",
    "api cli",
    "report",
    "checker",
    "audits",
    "attacks",
    "trials trainers",
    "dp",
    "bounds data models tasks",
    "mechanism",
    "errors internals",
]
ROW_OF = {name: depth for depth, row in enumerate(ROWS) for name in row.split()}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_run_one_way():
    for path in ROOT.glob("tfaudit/**/*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        used = {(*name, "")[1] for name in imports_of(path) if name[0] == "tfaudit"} - {own}
        if own != "__init__":
            assert all(ROW_OF.get(name, 0.5) > ROW_OF[own] for name in used), path


@pytest.mark.parametrize("names", [SAMPLERS, NEIGHBOURS])
def test_samplers_and_neighbours_are_never_told_apart_by_their_strings(names):
    for path in ROOT.glob("tfaudit/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            asks = isinstance(node, (ast.Compare, ast.MatchValue))
            parts = ast.walk(node) if asks else node.keys if isinstance(node, ast.Dict) else ()
            assert not any(isinstance(p, ast.Constant) and p.value in names for p in parts), path


def test_every_class_says_what_it_is():
    for path in ROOT.glob("tfaudit/**/*.py"):
        classes = (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ClassDef))
        assert [node.name for node in classes if not ast.get_docstring(node)] == [], path


def test_experiments_use_public_names_only():
    for path in ROOT.glob("experiments/**/*.py"):
        assert all(name == ["tfaudit"] for name in imports_of(path) if name[0] == "tfaudit"), path
        assert set(re.findall(r"(?<!-m )\btfaudit\.(\w+)", path.read_text())) <= set(
            tfaudit.__all__
        ), path


def test_the_reference_covers_every_public_name_and_flag():
    from tfaudit import check, run, score

    reference = (ROOT / "docs/reference.md").read_text()
    for name in tfaudit.__all__:
        assert getattr(tfaudit, name).__doc__
        assert f"`{name}" in reference
    for module in (run, check, score):
        assert [name for name in module.FLAGS if f"--{name}" not in reference] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_run(page, tmp_path, request):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists()
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    if "fashion_mnist" in code:
        request.getfixturevalue("real_data")
    if code:
        calls = [f"{name}()" for name in re.findall(r"^def (test_\w+)", code, re.MULTILINE)]
        (tmp_path / "example.py").write_text("\n".join([code, *calls]))
        subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)
