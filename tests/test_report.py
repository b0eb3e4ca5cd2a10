import ast
import dataclasses
import json
import math
import pathlib
import re

import numpy as np
import pytest

import tfaudit
from tfaudit.audits import evidence
from tfaudit.bounds import lower
from tfaudit.checker.results import Finding, Measurement
from tfaudit.report.check import CheckReport
from tfaudit.report.repeat import python_call
from tfaudit.report.results import report_of
from tfaudit.report.sweep import SweepReport

PASSED = "no violation found"
HOSTILE = '<script>alert("x")</script>$\\frac$'


@pytest.mark.slow
def test_users_text_stays_text_and_the_page_fetches_nothing(digits, tmp_path):
    y, config = (
        np.array([HOSTILE, HOSTILE + "!"])[digits.y],
        tfaudit.DPConfig(batch_size=50, epochs=1),
    )
    build = tfaudit.model_builder("lr", (8, 8, 1), 2)
    result = tfaudit.audit(
        build,
        digits.x,
        y,
        config,
        trials=10,
        output_dir=tmp_path,
        command=HOSTILE,
        include_records=True,
    )
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page + result._repr_html_()
    assert page.count("&lt;script&gt;") >= 3
    assert set(re.findall(r'(?:src|href)="([a-z]+):', page)) == {"data"}
    assert page.count("<img") == 4
    assert "come from your own data" in page
    loaded = tfaudit.load_result(tmp_path)
    assert (loaded.as_dict(), loaded.html()) == (result.as_dict(), page)


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.slow
def test_a_backdoored_record_is_stored_only_if_asked_for(tmp_path, asked):
    x = np.random.default_rng(0).random((60, 40)).astype("float32")
    x[:, -1] = 0.87654  # In every record, outside the trigger.
    build, config = tfaudit.model_builder("lr", (40,), 2), tfaudit.DPConfig(batch_size=20, epochs=1)
    options = {
        "poison": tfaudit.Backdoor(),
        "trials": 5,
        "output_dir": tmp_path,
        "include_records": asked,
    }
    tfaudit.audit(build, x, np.arange(60) % 2, config, **options)
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    forms = b"0.87654,", b"0.87654]", x[0, -1].tobytes(), x[0, -1].astype(float).tobytes()
    assert any(form in stored for form in forms) == asked
    assert ("<h2>The poison" in (tmp_path / "report.html").read_text()) == asked


@pytest.mark.slow
def test_the_call_in_the_report_repeats_the_audit(quick_audit, digits):
    result = quick_audit(
        neighbours="flip", init="known", seed=3, poison=tfaudit.ClipBKD(tune=False)
    )
    names = {
        "tfaudit": tfaudit,
        "build_model": tfaudit.model_builder("lr", (8, 8, 1), 2),
        "x": digits.x,
        "y": digits.y,
    }
    assert eval(python_call(result), names).scores_with == result.scores_with


@pytest.mark.slow
def test_a_sweeps_page_holds_each_threat_model_and_the_call_that_repeats_it(digits):
    names = {"tfaudit": tfaudit, "x": digits.x, "y": digits.y}
    build = names["build_model"] = tfaudit.model_builder("lr", (8, 8, 1), 2)
    configs = [tfaudit.DPConfig(1.0, noise, 50, 1) for noise in (0.5, 2.0)]
    sweep = tfaudit.sweep(build, digits.x, digits.y, configs, inits=["fixed", "random"], trials=4)
    page = sweep.html()
    assert "Fixed start: Every model" in page
    assert "Random start: Every model" in page
    again = eval(sweep.document().command, names)
    assert [r.scores_with for r in again.results] == [r.scores_with for r in sweep.results]


@pytest.mark.parametrize(
    "sides",
    [
        ([1.0] * 5, [1.0] * 5),
        ([np.nan] * 40, [0.0, -np.inf] * 20),
        ([np.nan], [np.nan]),
        ([1e300], [-1e300]),
    ],
)
def test_odd_scores_give_strict_json_and_a_page(tmp_path, sides):
    result = tfaudit.audit_scores(*sides, output_dir=tmp_path)
    json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    loaded = tfaudit.load_result(tmp_path)
    np.testing.assert_array_equal(loaded.scores_without, sides[1])
    assert (loaded.epsilon_upper, loaded.html()) == (math.inf, result.html())


def test_the_words_say_what_a_bound_cannot():
    perfect = tfaudit.audit_scores(np.ones(100), np.zeros(100), threshold=0.5, claimed_epsilon=8)
    words = " ".join(str(perfect).split())
    assert "at least 3.28" in words
    for caution in ("at its ceiling", "certifies nothing", "lies beyond the ceiling"):
        assert caution in words


@pytest.mark.slow
def test_a_one_run_audit_has_a_page(quick_audit):
    page = quick_audit(poison=tfaudit.InputCanaries()).html()
    assert "A fair coin included each of 25 canaries" in page
    assert "if the trade-off curve is Gaussian" in page


@pytest.mark.slow
def test_every_kind_of_result_is_true_only_if_it_passed(quick_audit, tmp_path):
    leaky = {"noise": 0, "sampling": "shuffle", "poison_size": 1}
    paired = quick_audit(**leaky, poison=tfaudit.ClipBKD(tune=False))
    one_run = quick_audit(**leaky, poison=tfaudit.GradientCanaries())
    scores = tfaudit.audit_scores(np.ones(99), np.zeros(99))
    for claim, passed in ((0.01, False), (50, True)):
        results = [dataclasses.replace(r, claimed_epsilon=claim) for r in (paired, one_run, scores)]
        findings = [] if passed else [Finding("noise scale", "Too little.", "", True)]
        for result in (*results, SweepReport(results[:1]), CheckReport([], findings)):
            (tmp_path / "result.json").write_text(json.dumps(result.as_dict()))
            loaded = tfaudit.load_result(tmp_path)
            assert [result.passed, bool(result), loaded.passed, bool(loaded)] == [passed] * 4


def test_an_inconclusive_check_fails_and_says_why():
    outcome = CheckReport(
        [Measurement("clipping", "not run", "", "the steps are uneven", True)], []
    )
    assert not outcome
    assert str(outcome).startswith("Inconclusive: the clipping probe did not run, since the steps")


@pytest.mark.parametrize(
    ("alpha", "said"),
    [(0.05, "95% conf"), (0.1, "90% conf"), (1.5e-6, "99.99985% conf"), (1e-9, "1 − 1e-09")],
)
def test_confidence_is_never_rounded_up(alpha, said):
    assert said in str(tfaudit.audit_scores([1], [0], alpha=alpha))


def test_rounding_hides_neither_a_violation_nor_a_small_claim():
    def headline(claim):
        result = tfaudit.audit_scores([1] * 100, [0] * 100, threshold=0.5, claimed_epsilon=claim)
        return str(result).splitlines()[0]

    assert headline(3.28) == "Violation: ε is at least 3.281, but the claim is 3.280."
    assert headline(0.001) == "Violation: ε is at least 3.28, but the claim is 0.001."


@pytest.mark.parametrize(("probe", "verdict"), [("sampler", "inconclusive"), ("overflow", PASSED)])
def test_a_check_that_was_saved_without_essential_keeps_its_verdict(tmp_path, probe, verdict):
    stored = CheckReport([Measurement(probe, "not run", "", "it raised")], []).as_dict()
    del stored["measurements"][0]["essential"]
    (tmp_path / "result.json").write_text(json.dumps(stored))
    assert tfaudit.load_result(tmp_path).verdict == verdict


def test_a_sweep_shares_alpha_before_it_accuses():
    scores = tfaudit.audit_scores([1] * 100, [0] * 100, threshold=0.5, claimed_epsilon=3.2)
    look = lower.Counts(100, 100, 0, 100, 0.05)
    hits = evidence.PairedHits(**scores.evidence, looks=[look], poison={})
    audit = dataclasses.replace(scores, evidence=hits)
    assert [SweepReport([audit] * n).verdict for n in (1, 2)] == ["violation", PASSED]


def test_the_report_never_asks_for_a_results_kind():
    """A kind is only looked up, compared with a folder's, or written into result.json."""
    folder = pathlib.Path(tfaudit.__file__).parent / "report"
    asking = {
        (path.name, function.name)
        for path in folder.glob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        and re.search(
            r"\.kind\b|'kind'\]|\b(isinstance|issubclass|hasattr|getattr|type)\(|__class__|\bcase ",
            ast.unparse(function),
        )
    }
    assert asking == {
        *(("results.py", name) for name in ("report_of", "load_result", "require_free_folder")),
        *(("base.py", name) for name in ("as_dict", "_strict")),
        ("audit.py", "from_stored"),
    }
    assert not re.search(r"\bkind\b|evidence|report\.", (folder / "report.html.jinja").read_text())


@pytest.mark.slow
def test_a_new_kind_of_audit_is_one_class(quick_audit, tmp_path, monkeypatch):
    monkeypatch.setitem(evidence.EVIDENCE, "bets", None)  # So that it is forgotten afterwards.

    @dataclasses.dataclass(frozen=True, eq=False)
    class Bets(evidence.Evidence):
        kind, title = "bets", "betting audit"
        capital: float

        def sentence(self):
            return f"The capital grew to {self.capital}."

    result = report_of(dataclasses.replace(quick_audit(), evidence=Bets(31.5)))
    result.save(tmp_path)
    loaded = tfaudit.load_result(tmp_path)
    assert (loaded.kind, loaded.evidence.capital, loaded.evidence) == (
        "bets",
        31.5,
        {"capital": 31.5},
    )
    assert "betting audit" in loaded.html()
    for words in (str(loaded), loaded.html()):
        assert "The capital grew to 31.5." in words
