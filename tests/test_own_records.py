"""With a user's own data, the outputs hold the audit's figures and nothing else of the records."""

import json
import sqlite3

import numpy as np
import pytest

import tfaudit
from tfaudit.audits import session
from tfaudit.trials.runner import TrialRunner
from tfaudit.trials.store import Store

pytestmark = pytest.mark.slow

FEATURES = 30
X = np.random.default_rng(1).normal(size=(20, FEATURES)).astype("float32")
NAMES = np.array(["healthy", "rare disease"])[np.arange(20) % 2]
BUILD, CONFIG = tfaudit.model_builder("lr", (FEATURES,), 2), tfaudit.DPConfig(1.0, 1.0, 10, 2)
QUICK = {"trials": 8, "calibration_trials": 4, "poison_size": 1, "workers": 0}
PAPERS = {"poison": tfaudit.ClipBKD(tune=False), "access": "outputs"}
ASSURANCE, WARNING = "No record, poison or class name is shown", "do not pass it on"


def audit(x=X, **settings):
    return tfaudit.audit(BUILD, x, NAMES, CONFIG, **{**QUICK, **settings})


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def read(monkeypatch):
    """By arm: what was observed of each model, and the numbers that were kept of it."""
    arms, rounds = {}, TrialRunner.rounds

    def spying(request):
        def reduce(seen):
            arms.setdefault(request.arm.name, []).append((seen, request.reduce(seen)))
            return arms[request.arm.name][-1][1]

        return request._replace(reduce=reduce)

    monkeypatch.setattr(
        TrialRunner,
        "rounds",
        lambda runner, requests, *rest: rounds(runner, [*map(spying, requests)], *rest),
    )
    return arms


@pytest.mark.parametrize("asked", [False, True])
def test_the_poison_its_norm_and_the_class_names_come_out_only_if_asked_for(
    tmp_path, capsys, asked
):
    sweep = tfaudit.sweep(
        BUILD,
        X,
        NAMES,
        [CONFIG],
        output_dir=tmp_path,
        include_records=asked,
        progress=True,
        **QUICK,
    )
    [result] = sweep.results
    said = "".join([*capsys.readouterr(), str(sweep), str(result), json.dumps(sweep.as_dict())])
    outputs = everything_in(tmp_path) + said.encode()
    for secret in (b"rare disease", b"relative_norm", b'"poison": [', b"<h2>The poison"):
        assert (secret in outputs) == asked
    assert (result.poison is not None) == result.holds_records == asked
    for report in (result, sweep):
        assert (ASSURANCE in report.html(), WARNING in report.html()) == (not asked, asked)


@pytest.mark.parametrize("poison", [tfaudit.ClipBKD(), tfaudit.Membership()])
def test_stored_trials_and_notes_are_sealed_and_open_with_the_records(tmp_path, read, poison):
    first = audit(poison=poison, output_dir=tmp_path)
    stored = everything_in(tmp_path)
    numbers = [n for trials in read.values() for _, row in trials for n in row.astype(float) if n]
    assert len(numbers) > 100
    assert not [number for number in numbers if number.tobytes() in stored]
    with sqlite3.connect(tmp_path / "trials.sqlite") as store:
        notes = store.execute("SELECT value FROM notes WHERE name = 'test' OR name LIKE 'arm %'")
        assert {type(json.loads(value)) for (value,) in notes} == {str}
    again = audit(poison=poison, output_dir=tmp_path)
    assert (again.scores_with, again.models_reused) == (first.scores_with, first.models_trained)


def test_all_that_a_pool_stores_is_sealed_and_opens_with_the_records(tmp_path, read, monkeypatch):
    learned, add = [], Store.add

    def spy(store, arm, trials, seconds, numbers=None):
        learned.extend([] if numbers is None else [numbers.copy()])
        add(store, arm, trials, seconds, numbers)

    monkeypatch.setattr(Store, "add", spy)
    x, names = np.tile(X, (3, 1)), np.tile(NAMES, 3)
    first, again = (
        tfaudit.audit(BUILD, x, names, CONFIG, trials=6, workers=0, output_dir=tmp_path)
        for _ in range(2)
    )
    assert (first.kind, first.holds_records, first.poison) == ("pool", False, None)
    assert (again.scores_with, again.models_reused) == (first.scores_with, first.models_trained)
    assert ASSURANCE in first.html()
    stored = everything_in(tmp_path)
    assert b"rare disease" not in stored
    rows = [row.astype(float) for arm in ("clean", "pool") for _, row in read[arm]]
    for numbers in (*rows, *learned):
        # Eight bytes of anything but zeros are too many to be there by chance.
        words = np.frombuffer(numbers.tobytes()[: numbers.nbytes // 8 * 8], np.uint64)
        telling = [word for word in np.unique(words) if word.tobytes().count(0) < 4]
        assert len(telling) > 5
        assert not [word for word in telling if word.tobytes() in stored]
    with sqlite3.connect(tmp_path / "trials.sqlite") as store:
        assert ("pool",) in store.execute("SELECT arm FROM learned").fetchall()
        notes = dict(store.execute("SELECT name, value FROM notes"))
    sealed = {name for name in notes if name.startswith("arm ")}
    assert {type(json.loads(notes[name])) for name in sealed} == {str}
    assert notes.keys() - sealed == {"salt", "identity", "device", "seconds", "interrupted"}


@pytest.mark.parametrize("keyed", [True, False])
def test_the_scores_cannot_be_solved_for_the_poison(monkeypatch, read, keyed):
    """A score is the noise along the poison. Whoever can draw the noise again has an equation."""
    if not keyed:
        monkeypatch.setattr(session, "secret_of", lambda x, y: b"")
    result = audit(trials=80, include_records=True, **PAPERS)
    read.clear()
    axes = np.vstack([np.eye(FEATURES), np.zeros(FEATURES)])
    outsider = tfaudit.Poison(0 * X[0], "healthy", queries=axes, score=lambda logits: 0.0)
    audit(0 * X, trials=80, poison=outsider, init_scale=0)
    noise = np.array(
        [seen.logits[:-1] - seen.logits[-1] for seen, _ in read["counted/0/without/1"]]
    )
    label = ["healthy", "rare disease"].index(result.evidence["poison"]["label"])
    solved = np.linalg.lstsq(noise[..., label], result.scores_without)[0]
    likeness = np.corrcoef(solved, result.poison)[0, 1]
    assert abs(likeness) < 0.7 if keyed else likeness > 0.999


def test_the_size_of_the_scores_does_not_tell_the_norm():
    results = [audit(scale * X, trials=60, **PAPERS) for scale in (1, 100)]
    assert np.std(results[1].scores_without) < 2 * np.std(results[0].scores_without)
    for result in results:
        hits = np.sum(np.array(result.scores_with) > result.evidence["threshold"])
        assert hits == result.evidence["hits_with"]


@pytest.mark.parametrize(
    "poison", [tfaudit.Membership(), tfaudit.InputCanaries(10), tfaudit.GradientCanaries()]
)
def test_one_run_gives_the_ranks_of_its_scores_and_the_same_figures(poison):
    hidden, shown = (audit(poison=poison, include_records=asked) for asked in (False, True))
    assert (hidden.epsilon_lower, hidden.evidence) == (shown.epsilon_lower, shown.evidence)
    assert hidden.scores_with == sorted(hidden.scores_with)
    ranks = np.sort(hidden.scores_with + hidden.scores_without)
    np.testing.assert_allclose(ranks, -ranks[::-1], atol=1e-9)  # The same for any records.
    assert not set(ranks) & set(shown.scores_with)


def test_public_data_shows_its_poison(digits):
    build = tfaudit.model_builder("lr", (8, 8, 1), 2)
    result = tfaudit.audit(build, digits, None, CONFIG, **QUICK)
    assert (np.shape(result.poison), result.holds_records) == ((8, 8, 1), False)


def test_a_folder_of_format_1_resumes_and_is_not_called_safe(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(session, "secret_of", lambda x, y: b"")
        first = audit(output_dir=tmp_path, include_records=True)
    store = sqlite3.connect(tmp_path / "trials.sqlite")
    store.executescript(
        "PRAGMA user_version = 1; DROP TABLE digests; DROP TABLE learned;"
        "DELETE FROM notes WHERE name = 'salt';"
        "DELETE FROM trials WHERE trial > 5 AND arm LIKE 'counted%'"
    )
    store.close()
    old = first.as_dict()
    del old["holds_records"], old["models_reused"], old["compiled_with"]
    old["settings"]["include_records"] = False
    (tmp_path / "result.json").write_text(json.dumps(old))
    loaded, resumed = tfaudit.load_result(tmp_path), audit(output_dir=tmp_path)
    assert (loaded.poison, resumed.poison) == (first.poison, None)
    assert (resumed.scores_with, resumed.models_reused) == (
        first.scores_with,
        first.models_trained - 4,
    )
    for result in (loaded, resumed):
        assert (ASSURANCE in result.html(), WARNING in result.html()) == (False, True)


@pytest.mark.parametrize("asked", [False, True])
def test_a_poison_that_was_set_aside_still_marks_its_folder(tmp_path, asked):
    audit(output_dir=tmp_path, include_records=asked)
    again = audit(output_dir=tmp_path, reuse=False)
    assert again.holds_records == (b'"poison": [' in everything_in(tmp_path)) == asked
