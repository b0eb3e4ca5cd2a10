import ast
import dataclasses
import json
import math
import pathlib
import re

import numpy as np
import pytest
from scipy import stats

import tfaudit
from tfaudit.audits import evidence
from tfaudit.audits.results import Scrutiny
from tfaudit.bounds import lower
from tfaudit.bounds.measured import TradeOff
from tfaudit.checker.results import Finding, Measurement
from tfaudit.report.audit import AuditReport
from tfaudit.report.check import CheckReport
from tfaudit.report.progress import Bar
from tfaudit.report.repeat import python_call
from tfaudit.report.results import report_of
from tfaudit.report.sweep import SweepReport

PASSED = "no violation found"
HOSTILE = '<script>alert("x")</script>$\\frac$'
GUESSES = evidence.PoolGuesses(
    models=100,
    candidates=5000,
    members=50.0,
    poison_size=1,
    records_displaced=120,
    guesses=90,
    correct=20,
    trade_off=[[0.5, 0.8], [0.015, 0.08], [0.005, 0.04], [0.001, 0.011]],
    growth=[[5, 0.5], [80, 2.0]],
    clean_accuracy=0.9,
    at_ceiling=False,
    broken_models=0,
    forfeited_models=0,
    shares_randomness=False,
)
SETTINGS = {
    **vars(tfaudit.DPConfig(1.0, 4.0, 1000, 10, records=1000)),
    **{"alpha": 0.05, "delta": 1e-5, "neighbours": "add", "claims": "mechanism", "init": "fixed"},
    **{"attack": "pool", "access": "weights", "model": "lr", "trainer": "mine.py:train"},
}


def pool(scrutiny=None, guesses=None, settings=None, **fields):
    """A pool audit that passed, but for these changes."""
    result = AuditReport(
        *(2.0, 4.0, 8.0, 4.0),
        evidence=dataclasses.replace(GUESSES, **guesses or {}),
        curve_based={},
        scores_with=[1.0, 2.0],
        scores_without=[0.0, 1.0],
        accuracy=0.88,
        settings=SETTINGS | (settings or {}),
        scrutiny=Scrutiny(**{"curve_p": 1.0, "noise_caught": 0.7} | (scrutiny or {})),
    )
    return dataclasses.replace(result, **fields)


def words(result):
    return " ".join(str(result).split())


WEAK, ONLY_EPSILON = {"noise_caught": None}, {"claims": "epsilon"}
EACH_VERDICT = {
    PASSED: pool(),
    "inconclusive": pool(WEAK),
    "not as claimed": pool(WEAK | {"curve_p": 0.001}),
    "violation": pool(WEAK | {"claim_p": 0.001}, epsilon_lower=5.0),
}


@pytest.mark.slow
def test_each_verdict_has_its_own_words_symbol_and_colour_and_loads_back_equal(tmp_path):
    tops = []
    for verdict, result in EACH_VERDICT.items():
        headline, plain = str(result).splitlines()[:2]
        assert headline.lower().startswith(f"{verdict}:")
        assert ("Passed" in plain) == result.passed
        result.save(tmp_path)
        assert tfaudit.load_result(tmp_path) == result
        page = (tmp_path / "report.html").read_text()
        assert f"<h1>{plain[2:-1]}</h1>" in page
        assert "<h2>The bound as models are added" in page
        tops.append((plain[0], plain[2:], re.search(r"header { background: (#\w+)", page)[1]))
    assert [len(set(kind)) for kind in zip(*tops, strict=True)] == [4, 4, 4]


def test_only_a_terminal_gets_colour(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    result = EACH_VERDICT["violation"]
    assert result.for_terminal() == str(result)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert result.for_terminal().startswith("\x1b[1;31mViolation")
    monkeypatch.setenv("NO_COLOR", "1")
    assert result.for_terminal() == str(result)


@pytest.mark.parametrize(
    ("result", "said", "unsaid"),
    [
        (
            pool({"wide_clip_caught": True}),
            "Noise 30% too small, or more. Likewise a clip norm 1.43",
            "fired",
        ),
        (pool(), "Noise 30% too small", "Likewise"),
        (pool(), "batches are drawn was not tested", "shuffled"),
        (pool({"noise_caught": 0.0}), "Only a trainer that adds no noise", "too small"),
        (pool({"shuffling_caught": True}), "Also batches that are shuffled", "missed"),
        (pool({"shuffling_caught": False}), "may have missed batches that are shuffled", "Also"),
        (pool(settings=ONLY_EPSILON, epsilon_upper=9.0), "leak 1.43 times as strong", "too small"),
        (pool(settings=ONLY_EPSILON), "claimed ε allows", "DP-SGD"),
        (pool({"curve_p": 0.01}), "curve test fired", "sampler test"),
        (pool({"curve_p": 0.01}), "Whether the true ε exceeds it is not proven", "Violation"),
        (pool({"sampler_p": 0.01}), "sampler test fired", "curve test"),
        (pool(epsilon_lower=5.0), "tfaudit.check", "calibrate_noise"),
        (pool(epsilon_lower=5.0, epsilon_upper=9.0), "calibrate_noise", "not proven"),
        (pool(epsilon_upper=9.0), 'use claims="epsilon"', "Would catch"),
        (pool(claimed_epsilon=math.inf), "state a claim with claimed_epsilon", "claimed ε allows"),
        (pool(guesses={"shares_randomness": True}), "from config.seed", "6.0% hits"),
        (pool(WEAK), "raising trials", "More records"),
        (pool(WEAK, {"members": 3.0}), "More records", "init="),
        (pool(WEAK, settings={"init": "random"}), 'init="fixed"', "NaN"),
        (pool(WEAK, {"broken_models": 100}), "lower learning rate", "raising trials"),
        (pool(WEAK, {"broken_models": 100}), "not measured", "6.0% hits"),
        (pool(WEAK | {"stopped": "out of time"}), "larger time_budget", "interrupted"),
        (pool({"stopped": "interrupted"}), "was interrupted", "time ran out"),
        (pool({"stopped": "refuted", "curve_p": 0.01}), "stopped early", "interrupted"),
        (
            pool(),
            "displaced 120 records. Accuracy was 88.0% with them, and roughly 90.0%",
            "stopped",
        ),
        (pool(guesses={"clean_accuracy": None}), "displaced 120 records", "Accuracy"),
        (pool(guesses={"poison_size": 4}), "group of 4 records, not for one person", "too few"),
        (pool(guesses={"models": 1, "candidates": 1000}), "to measure hits at 0.1%", "at 1%"),
        (dataclasses.replace(pool(), scrutiny=None), "does not say", "30%"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_words_fit_the_case(result, said, unsaid):
    assert said in words(result)
    assert unsaid not in words(result)


def test_the_hits_for_one_person_are_the_claims_and_the_pools():
    """Ten full batches with noise 4 are a Gaussian mechanism. A group leaves the limits alone."""
    for result in (pool(), pool(guesses={"poison_size": 4})):
        rows = re.findall(r"([\d.]+)% +([\d.]+)% hits +([\d.]+)% hits +([\d.]+)% hits", str(result))
        alarms, by_epsilon, by_dpsgd, measured = np.array(rows, float).T / 100
        assert alarms.tolist() == [0.01, 0.001]
        assert by_epsilon == pytest.approx(math.exp(4) * alarms + 1e-5, abs=6e-4)
        assert by_dpsgd == pytest.approx(
            stats.norm.cdf(stats.norm.ppf(alarms) + 10**0.5 / 4), abs=1e-3
        )
        assert measured == pytest.approx([0.06, 0.011])


def test_hits_are_measured_from_scores_only_where_there_are_enough():
    spread = stats.norm.ppf((np.arange(1000) + 0.5) / 1000)
    found = TradeOff.of_scores(spread + 2, spread)
    assert found.hit_rate(0.01) == pytest.approx(stats.norm.cdf(2 - 2.326), abs=0.02)
    assert found.hit_rate(0.001) is None
    ties = TradeOff.of_scores(np.full(1000, np.nan), np.full(1000, np.nan))
    assert ties.hit_rate(0.01) == pytest.approx(0.01)


def test_the_trade_off_curve_has_log_axes_and_the_claim():
    from matplotlib.figure import Figure

    axes = Figure().subplots()
    next(pool()._figures()).draw(axes)
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    lines = {line.get_label(): line.get_data() for line in axes.lines}
    assert np.interp(0.005, *lines["measured"]) == pytest.approx(0.04, rel=0.02)
    assert {"claimed ε allows", "correct DP-SGD allows"} < lines.keys()


def test_checkpoints_are_worded():
    assert (
        "sees the weights after every step"
        in pool(settings={"access": "checkpoints"})._assumptions()
    )


@pytest.mark.slow
def test_a_sweep_of_pools_shows_each_verdict():
    sweep = SweepReport(list(EACH_VERDICT.values()))
    assert str(sweep).startswith("Violation in a sweep of 4 audits")
    page = sweep.html()
    for verdict in EACH_VERDICT:
        assert f"\n  {verdict} " in str(sweep)
        assert f"&nbsp;{verdict}</b>" in page


def test_the_bar_shows_the_bound_and_only_counts_once_it_has_no_end(capsys):
    bar = Bar()
    bar.expect(10)
    bar.advance(4, reused=False)
    bar.proven(1.239)
    assert re.search(r"4/10 models.* left, ε ≥ 1.23$", str(bar._bar))
    bar.advance(20, reused=False)
    assert re.fullmatch(r"Training: 24 models in [\d:]+, ε ≥ 1.23", str(bar._bar))
    bar.expect(100)
    bar.close()
    assert "left" not in capsys.readouterr().err.split("\r")[-1]


@pytest.mark.slow
def test_the_call_in_a_pools_report_repeats_it_and_its_result_loads_equal(digits, tmp_path):
    names = {"tfaudit": tfaudit, "x": digits.x, "y": digits.y}
    build = names["build_model"] = tfaudit.model_builder("lr", (8, 8, 1), 2)
    options = {"poison": tfaudit.CanaryPool(count=5), "claims": "epsilon", "trials": 6, "seed": 3}
    config = tfaudit.DPConfig(batch_size=50, epochs=1)
    result = tfaudit.audit(build, digits.x, digits.y, config, output_dir=tmp_path, **options)
    assert tfaudit.load_result(tmp_path) == result
    again = eval(python_call(result), names)
    assert (again.evidence, again.scrutiny) == (result.evidence, result.scrutiny)
    assert again.settings["claims"] == "epsilon"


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
        poison=tfaudit.ClipBKD(),
        output_dir=tmp_path,
        command=HOSTILE,
        include_records=True,
    )
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page + result._repr_html_()
    assert page.count("&lt;script&gt;") >= 3
    assert set(re.findall(r'(?:src|href)="([a-z]+):', page)) == {"data"}
    assert page.count("<img") == 3 + bool(result.evidence.growth)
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
    assert words(perfect).startswith("Inconclusive: ε is at least 3.28")
    for caution in ("at its ceiling", "lies beyond the ceiling"):
        assert caution in words(perfect)
    assert "certifies nothing" in words(pool())
    assert "Passed" not in words(tfaudit.audit_scores([1], [0]))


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
        scrutiny = Scrutiny(claim_p=float(passed), noise_caught=0.5)
        changes = {"claimed_epsilon": claim, "epsilon_upper": claim, "scrutiny": scrutiny}
        results = [dataclasses.replace(r, **changes) for r in (paired, one_run, scores)]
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
    for said in (words(loaded), loaded.html()):
        assert "The capital grew to 31.5." in said
