"""What release 0.2.0 stored still opens, and what its manual shows still runs."""

import contextlib
import json
import os
import pathlib
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys

import keras
import numpy as np
import pytest

import tfaudit

ROOT = pathlib.Path(__file__).parents[1]
RELEASE = "01bea82"

# folder: (verdict, lower bounds). test_budget.py opens the two files of a private model.
STORED = {
    "paired": ("no violation found", [0.374633]),
    "one-run": ("no violation found", [0]),
    "sweep": ("no violation found", [0.301827, 0.199570]),
    "scores": ("violation", [2.324637]),
    "check": ("violation", []),
}


def stored_json(folder):
    return json.loads((folder / "result.json").read_text())


def assert_kept(old, new, where="result"):
    """Later releases may add fields, but neither drop nor change one."""
    if isinstance(old, dict):
        for key in old.keys() - {"format_version"}:
            assert key in new, f"{where} lost {key}"
            assert_kept(old[key], new[key], f"{where}.{key}")
    elif isinstance(old, list):
        for parts in zip(old, new, strict=True):
            assert_kept(*parts, where)
    else:
        assert new == old, where


def test_no_released_item_is_left_untested(released):
    items = {path.name for path in released.iterdir()}
    assert items == {*STORED, "private.keras", "private.weights.h5"}


@pytest.mark.parametrize("name", STORED)
def test_a_result_opens_with_its_figures(released, name):
    result, (verdict, bounds) = tfaudit.load_result(released / name), STORED[name]
    assert result.verdict == verdict
    assert str(result).lower().startswith(verdict)
    if name == "check":
        [finding] = result.findings
        assert (finding.cause, finding.leak) == ("The noise is 49.8% too small.", True)
    else:
        audits = result.results if name == "sweep" else [result]
        assert [audit.epsilon_lower for audit in audits] == pytest.approx(bounds, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", STORED)
def test_every_stored_field_survives_loading_and_saving(released, tmp_path, name):
    for folder in (path.parent for path in (released / name).rglob("result.json")):
        result, saved = tfaudit.load_result(folder), tmp_path / folder.name
        result.save(saved)
        assert_kept(stored_json(folder), stored_json(saved))
        assert tfaudit.load_result(saved) == result
        assert (saved / "report.html").exists()


def trials_in(folder):
    with contextlib.closing(sqlite3.connect(folder / "trials.sqlite")) as store:
        return set(store.execute("SELECT * FROM trials WHERE arm NOT LIKE 'control/%'"))


@pytest.mark.slow
def test_the_paired_audit_resumes_and_trains_no_model_but_controls(released, tmp_path):
    folder = shutil.copytree(
        released / "paired", tmp_path / "paired", copy_function=shutil.copyfile
    )
    folder.chmod(0o700)
    before, trials = tfaudit.load_result(folder), trials_in(folder)
    data = tfaudit.load_data("digits", classes=(3, 8))
    build_model = tfaudit.model_builder("lr", data.x.shape[1:], classes=2)
    config = tfaudit.DPConfig(noise_multiplier=1.1, batch_size=50, epochs=5)
    after = tfaudit.audit(
        build_model, data.x, data.y, config, poison=tfaudit.ClipBKD(), trials=60, output_dir=folder
    )
    assert after.models_reused == before.models_trained == len(trials)
    assert trials_in(folder) == trials
    for key in ("hits_with", "trials_with", "hits_without", "trials_without", "poison_size"):
        assert after.evidence[key] == before.evidence[key]
    assert 0 < after.epsilon_lower <= after.epsilon_ceiling  # It is now that of a bet.
    assert after.scores_with == pytest.approx(before.scores_with)
    assert after.scores_without == pytest.approx(before.scores_without)


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, encoding="utf-8")


@pytest.fixture(scope="module")
def manual():
    """The text of each page, as released."""
    try:
        paths = git("ls-tree", "-r", "--name-only", RELEASE, "README.md", "docs").split()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"Git does not have commit {RELEASE}, which holds the released manual.")
    return {path: git("show", f"{RELEASE}:{path}") for path in paths if path.endswith(".md")}


def python_in(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


WITH_PYTHON = ["README.md", *(f"docs/{p}.md" for p in ("data", "results", "trainers", "training"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_PYTHON)
def test_the_manuals_python_runs_as_it_is(manual, page, tmp_path, request):
    assert [path for path, text in manual.items() if python_in(text)] == WITH_PYTHON
    code, today = python_in(manual[page]), ROOT / page
    if today.exists() and python_in(today.read_text()) == code:
        return  # test_architecture.py runs it.
    if "fashion_mnist" in code:
        request.getfixturevalue("real_data")
    calls = [f"{name}()" for name in re.findall(r"^def (test_\w+)", code, re.MULTILINE)]
    (tmp_path / "example.py").write_text("\n".join([code, *calls]))
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)


def commands_in(text):
    """What follows `python`, in shell blocks and inline. Scripts may be named without it."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    inline = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    for line in [*re.split(r"\n|&&", blocks), *inline]:
        if match := re.match(r"\s*(?:python )(-m tfaudit\..*)", line, re.DOTALL):
            yield " ".join(shlex.split(match[1], comments=True))
        elif match := re.match(r"(?:python experiments/)?([a-z_0-9]+\.py( .*|$))", line, re.DOTALL):
            yield " ".join(shlex.split(f"experiments/{match[1]}", comments=True))


SMALL_AUDIT = "--train_size=64 --epochs=1 --trials=2 --calibration_trials=2 --poison_size=1"
FILLED_IN = {
    "--dataset=…": "--dataset=fashion_mnist",
    "--scores=FILE": "--scores=scores.csv",
    "HEAD:6379": "",  # No cluster is looked for. test_durability.py starts one of its own.
    "experiments/": f"{shlex.quote(str(ROOT))}/experiments/",
}

USERS_CODE = """
import keras

FUNCTION = train = plain


def BUILD():
    layers = [keras.layers.Flatten(), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((8, 8, 1)), *layers])
"""


def made_small(command):
    if command in ("-m tfaudit.check", "-m tfaudit.score"):  # Only named, in a table of flags.
        command += " --help"
    elif command.startswith("-m tfaudit.run"):
        command += f" {SMALL_AUDIT} --notune" + " --workers=1" * ("--trainer" in command)
    for placeholder, value in FILLED_IN.items():
        command = command.replace(placeholder, value)
    return shlex.split(command)


def write_named_files(folder):
    for name in ("train.py", "FILE.py"):
        (folder / name).write_text((ROOT / "tests/faulty.py").read_text() + USERS_CODE)
    values = np.random.default_rng(0).normal(size=(80, 2))
    patients = [f"{at},{a},{b},{at % 2}" for at, (a, b) in enumerate(values)]
    (folder / "patients.csv").write_text("\n".join(["id,age,weight,outcome", *patients]))
    scores = [f"{score},{at % 2}" for at, score in enumerate(values[:, 0])]
    (folder / "scores.csv").write_text("\n".join(["score,poisoned", *scores]))
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).save(folder / "net.keras")


def needs(command):
    if "tf_privacy:" in command:
        return "tf_privacy_python"
    return "real_data" if re.search("cifar10|pretrain|…", command) else None


def ended_well(command, status, output):
    if "tf_privacy:" in command:  # The manual shows it leak.
        return status == 3
    # Two trials can settle nothing. An error has the same status, but no report.
    return status == 0 or (status == 1 and re.search(r"^Inconclusive\b", output, re.MULTILINE))


@pytest.mark.slow
def test_the_manuals_commands_run(manual, tmp_path, request):
    commands = sorted({command for text in manual.values() for command in commands_in(text)})
    assert len(commands) == 29
    missing = {}
    for fixture in ("real_data", "tf_privacy_python"):
        try:
            if python := request.getfixturevalue(fixture):
                (tmp_path / ".venv-tfp").symlink_to(pathlib.Path(python).absolute().parents[1])
        except pytest.skip.Exception as reason:
            missing[fixture] = str(reason)
    commands = [command for command in commands if needs(command) not in missing]
    write_named_files(tmp_path)
    subprocess.run(
        [sys.executable, ROOT / "tests/run_commands.py"],
        input=json.dumps(list(map(made_small, commands))).encode(),
        cwd=tmp_path,
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        check=True,
    )
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    failures = [
        f"python {command}: {status}\n{output}"
        for command, (status, output) in zip(commands, outcomes, strict=True)
        if not ended_well(command, status, output)
    ]
    assert not failures, "\n".join(failures)
    if missing:
        pytest.skip(f"Only some commands ran. {' '.join(missing.values())}")
