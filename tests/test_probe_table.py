"""One table says which probes run, for which sampler, and with what share of α."""

import runpy

import numpy as np
import pytest
from test_update_rules import check_rule, rates

import tfaudit
from tfaudit.checker import check
from tfaudit.checker.probes.base import Reading
from tfaudit.checker.table import PROBES, Probe
from tfaudit.mechanism.samplers.base import SAMPLERS, Schedule
from tfaudit.mechanism.samplers.poisson import Poisson

PLAIN_SGD = rates(lambda *_: 1)

NEW_PROBE = """
import numpy as np
from scipy import stats

from tfaudit.checker.probes.base import Checker, Reading
from tfaudit.checker.probes.controls import pure_noise


def tails(checker: Checker) -> Reading:
    noise = np.concatenate(checker.once(pure_noise))
    odd = checker.rejects(stats.kurtosistest(noise).pvalue)
    cause = "The noise has the wrong tails." if odd else None
    return Reading("excess kurtosis 0", f"{stats.kurtosis(noise):.2f}", cause)
"""


@pytest.fixture
def add_row(monkeypatch):
    return lambda probe: monkeypatch.setattr(check, "PROBES", [*check.PROBES, probe])


@pytest.fixture
def own_samplers():
    known = set(SAMPLERS)
    yield
    for name in set(SAMPLERS) - known:
        del SAMPLERS[name]


def test_a_probe_comes_after_those_that_it_needs():
    for row, probe in enumerate(PROBES):
        assert set(probe.needs) <= {earlier.read for earlier in PROBES[:row]}, probe.name


def test_a_new_probe_is_one_file_and_one_row(tmp_path, add_row):
    (tmp_path / "tails.py").write_text(NEW_PROBE)
    tails = runpy.run_path(tmp_path / "tails.py")["tails"]
    [scale] = [probe.read for probe in PROBES if probe.name == "noise scale"]
    add_row(Probe("noise tails", tails, needs=(scale,), essential=True, tests=1))

    assert check_rule(PLAIN_SGD).passed
    assert check_rule(PLAIN_SGD, "uniform noise").findings[-1].probe == "noise tails"
    louder = check_rule(PLAIN_SGD, "5% more noise")
    assert louder.verdict == "inconclusive"
    assert louder.measurements[-1].measured.endswith("unless the noise scale probe passes")


def test_alpha_is_shared_among_all_declared_tests(add_row):
    declared = sum(probe.tests for probe in PROBES) + 1000

    def read(checker):
        return Reading("", str([checker.rejects(p * 1e-6 / declared) for p in (0.999, 1.001)]))

    add_row(Probe("many", read, tests=1000))
    assert check_rule(PLAIN_SGD).measurements[-1].measured == "[True, False]"


@pytest.mark.parametrize("declared", [0, 2])
def test_an_undeclared_test_gives_no_verdict(add_row, declared):
    def read(checker):
        return Reading("", str([checker.rejects(0.5) for _ in range(declared + 1)]))

    add_row(Probe("greedy", read, tests=declared))
    with pytest.raises(tfaudit.TfauditError, match="more statistical tests"):
        check_rule(PLAIN_SGD)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("batches", [None, "shuffles", "fixed-size batches"])
def test_a_sampler_without_a_test_is_not_judged_by_anothers(own_samplers, fixed, batches):
    class Other(Poisson):
        name, adjective, fixed_size = "other", "other", fixed

    outcome = check_rule(PLAIN_SGD, batches, sampling="other")
    assert (outcome.verdict, outcome.findings) == ("inconclusive", [])
    assert outcome.reason == "the sampler probe did not run, since it has no test for other batches"


def test_drawing_with_replacement_is_no_fault_where_it_is_the_claim(own_samplers):
    class WithReplacement(Poisson):
        name = "with replacement"

        def draw(self, config, rng):
            rows = rng.integers(config.size, size=config.steps * config.batch_size)
            return Schedule(rows, np.arange(config.steps + 1) * config.batch_size)

        spend = None  # A check accounts nothing.

    outcome = check_rule(PLAIN_SGD, "with replacement", sampling="with replacement")
    assert (outcome.verdict, outcome.findings) == ("inconclusive", [])
