"""The whole pool audit, on mechanisms that use up all that they are allowed."""

import contextlib
import itertools
import math

import numpy as np
import pytest
from scipy import special, stats
from simulated import Mechanism, audit, lottery

import tfaudit
from tfaudit.attacks.lottery import Crowd
from tfaudit.audits import power
from tfaudit.audits.verdicts import ACCUSING
from tfaudit.bounds import betting, curves
from tfaudit.mechanism import groups
from tfaudit.mechanism.samplers.base import Spend
from tfaudit.trials.jobs import FinishedJob
from tfaudit.trials.runner import TrialRunner
from tfaudit.trials.store import Store

ALPHA, REPEATS = 0.2, 100
MOST_ERRORS = stats.binom.ppf(0.99, REPEATS, ALPHA)
GAUSSIAN_EPSILON = curves.gaussian_epsilon(0.5, 1e-5)
ONLY_EPSILON = {"alpha": ALPHA, "claims": "epsilon", "trials": 60}


def randomised_response(rng, counts):
    """ε = 1 for each record."""
    return (counts[:, 0] > 0) ^ (rng.random(len(counts)) < special.expit(-1))


def all_or_nothing(rng, counts):
    """ε = 0 at δ = 0.2."""
    return counts[:, 0] * 50 * (rng.random() < 0.2) + rng.normal(size=len(counts))


class Gaussian(Mechanism):
    """Full-batch DP-SGD of one step, with this share of the config's noise."""

    def __init__(self, share):
        self.share = share

    def run(self, jobs):
        for job in jobs:
            noise = self.share * job.arm.config.noise_multiplier
            self.release = lambda rng, c, noise=noise: c[:, 0] + rng.normal(0, noise, len(c))
            yield from super().run([job])


@pytest.fixture
def without_power(monkeypatch):
    """What a pass would have caught takes most of such a small audit's time."""
    monkeypatch.setattr(power, "_NOISE_SHARES", np.zeros(1))
    monkeypatch.setattr(power, "_control_signal", lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize("room", [30, 20])
def test_the_bound_holds_for_randomised_response_and_comes_close(without_power, room):
    pool, plan = Mechanism(randomised_response), lottery(room=room)  # 20 often overflow.
    bounds = [audit(pool, s, 1, plan, **ONLY_EPSILON).epsilon_lower for s in range(REPEATS)]
    assert np.sum(np.array(bounds) > 1) <= MOST_ERRORS
    assert np.median(bounds) > (0.7 if room == 30 else 0.6)


@pytest.mark.slow
@pytest.mark.parametrize("sound", [True, False])
def test_a_mechanism_may_reveal_every_coin_with_probability_delta(
    without_power, monkeypatch, sound
):
    if not sound:
        under = betting.Game.under
        monkeypatch.setattr(
            betting.Game, "under", lambda game, e, delta: under(game, e, delta / 20)
        )
    pool = Mechanism(all_or_nothing)
    results = [audit(pool, seed, 0, delta=0.2, **ONLY_EPSILON) for seed in range(REPEATS)]
    assert (sum(result.epsilon_lower > 0 for result in results) <= MOST_ERRORS) == sound


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 2])
def test_a_mechanism_that_meets_its_curve_is_not_accused_however_often_asked(without_power, copies):
    pool, plan, accused = Gaussian(1), lottery(copies=copies), 0
    for seed in range(REPEATS):
        options = {"store": Store(None, {}), "alpha": ALPHA}
        results = [audit(pool, seed, GAUSSIAN_EPSILON, plan, trials=n, **options) for n in (9, 80)]
        accused += any(result.verdict in ACCUSING for result in results)
    assert accused <= MOST_ERRORS


class SlowWhenSilent(Mechanism):
    """Has its own randomness, and is slow unless it reveals the coins. Eight workers run it."""

    size = 8

    def __init__(self, seed, killed=False):
        self.rng, self.killed = np.random.default_rng(seed), killed
        super().__init__(lambda _, counts: all_or_nothing(self.rng, counts))

    def run(self, jobs):
        slow = []
        for job in jobs:
            found = [self.observe(None, deal) for deal in job.dealt()]
            finished = job, FinishedJob(found, 10.0, "none")  # So each job is one trial.
            if not job.deals or found[0].logits.max() > 0.3:
                yield finished
            elif self.killed:
                self.killed = False
                raise KeyboardInterrupt
            else:
                slow.append(finished)
        yield from slow


@pytest.mark.slow
def test_models_count_in_the_order_of_their_numbers(without_power):
    for seed in range(3):
        ordered = Mechanism(lambda _, c, rng=np.random.default_rng(seed): all_or_nothing(rng, c))  # noqa: B008
        options = {"delta": 0.2, **ONLY_EPSILON}
        assert audit(SlowWhenSilent(seed), seed, 0, **options).evidence == (
            audit(ordered, seed, 0, **options).evidence
        )


@pytest.mark.slow
@pytest.mark.parametrize("sound", [True, False])
def test_killing_each_slow_model_and_resuming_proves_nothing(without_power, monkeypatch, sound):
    if not sound:
        monkeypatch.setattr(TrialRunner, "_forfeited", lambda *_: set())
    accused = []
    for seed in range(3):
        pool, result = SlowWhenSilent(seed), None
        options = ONLY_EPSILON | {"delta": 0.2, "trials": 16, "store": Store(None, {})}
        while result is None:
            pool.killed = True
            with contextlib.suppress(KeyboardInterrupt):
                result = audit(pool, seed, 0, trainer=print, **options)
        accused.append(result.verdict == "violation")
    assert accused == [not sound] * 3


SAMPLED = tfaudit.DPConfig(noise_multiplier=1.33, batch_size=40, epochs=24, records=1000)


def sampled(shuffles):
    """Each label pulls its own way, by a whole clip norm."""

    def release(rng, counts):
        uses = rng.binomial(counts * SAMPLED.steps, SAMPLED.sampling_rate)
        uses = counts * SAMPLED.epochs if shuffles else uses
        noise = rng.normal(0, SAMPLED.noise_multiplier * math.sqrt(SAMPLED.steps), len(counts))
        return (uses[:, 0] - uses[:, 1] + noise) / 30

    return Mechanism(release)


@pytest.mark.slow
@pytest.mark.parametrize("shuffles", [False, True])
def test_the_crowd_tells_shuffling_from_poisson_sampling(without_power, shuffles):
    plan = lottery(crowd=Crowd(100 + np.arange(203), 100, (0, 1)))
    options = {"config": SAMPLED, "alpha": ALPHA, "trials": 100}
    found = [audit(sampled(shuffles), seed, 4.1, plan, **options).scrutiny for seed in range(10)]
    refuted = sum(scrutiny.sampler_p <= ALPHA for scrutiny in found)
    assert refuted >= 9 if shuffles else refuted <= 2
    assert sum(scrutiny.shuffling_caught for scrutiny in found) >= 3


@pytest.mark.slow
def test_what_a_pass_says_it_would_have_caught_is_caught():
    caught = []
    for seed in range(10):
        passed = audit(Gaussian(1), seed, GAUSSIAN_EPSILON, trials=100)
        assert passed.passed
        share = passed.scrutiny.noise_caught
        assert 0.3 <= share < 1
        faulty = audit(Gaussian(share), 10 + seed, GAUSSIAN_EPSILON, trials=100)
        caught.append(faulty.verdict in ACCUSING)
    assert sum(caught) >= 8


@pytest.mark.parametrize(
    "release",
    [
        lambda rng, counts: np.full(len(counts), np.nan),
        lambda rng, counts: np.zeros(len(counts)),
        lambda rng, counts: rng.normal(size=len(counts)),
    ],
)
def test_an_audit_that_sees_nothing_is_no_pass(release):
    result = audit(Mechanism(release), 0, GAUSSIAN_EPSILON, trials=30)
    assert (result.verdict, result.passed, result.epsilon_lower) == ("inconclusive", False, 0)


def test_a_pass_allows_for_the_models_that_were_forfeited():
    def with_forfeits(share):
        store = Store(None, {})
        audit(Gaussian(share), 0, GAUSSIAN_EPSILON, trials=1, store=store)
        store.set_note("begun pool", 60)
        return audit(Gaussian(share), 0, GAUSSIAN_EPSILON, trials=120, store=store)

    whole, cut = audit(Gaussian(1), 0, GAUSSIAN_EPSILON, trials=120), with_forfeits(1)
    assert cut.evidence["forfeited_models"] == 59
    assert with_forfeits(cut.scrutiny.noise_caught).verdict in ACCUSING
    assert with_forfeits(whole.scrutiny.noise_caught).verdict not in ACCUSING


@pytest.mark.slow
def test_a_trainer_whose_start_stands_in_for_its_noise_is_no_pass():
    start_alone = Mechanism(lambda rng, counts: counts[:, 0] + rng.normal(0, 2, len(counts)))
    options = {"trials": 200, "trainer": print}
    assert audit(Gaussian(1), 0, GAUSSIAN_EPSILON, **options).passed
    assert audit(start_alone, 0, GAUSSIAN_EPSILON, **options).verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize(("jobs", "controls"), [(1, ""), (0, "missing")])
def test_controls_that_are_cut_short_count_as_far_as_they_got(monkeypatch, jobs, controls):
    calls = itertools.count()

    class SoonDue(power.Stop):
        def is_due(self):
            return next(calls) >= jobs

    monkeypatch.setattr(power, "Stop", SoonDue)
    result = audit(Gaussian(1), 0, GAUSSIAN_EPSILON, trials=200, trainer=print, init="random")
    assert (result.scrutiny.controls, result.passed) == (controls, not controls)


def test_an_audit_whose_models_are_mostly_nan_is_no_pass():
    def release(rng, counts):
        return counts[:, 0] + rng.normal(0 if rng.random() < 0.4 else np.nan, 1.5, len(counts))

    result = audit(Mechanism(release), 0, 2, trials=300, claims="epsilon")
    assert result.scrutiny.noise_caught is not None
    assert result.verdict == "inconclusive"


def test_a_resumed_audit_is_the_one_that_ran_through():
    pool, store = Gaussian(1), Store(None, {}, b"secret")
    options = {"claims": "epsilon", "store": store}
    results = [audit(pool, 0, 9, trials=trials, **options) for trials in (7, 40, 9)]
    whole = audit(pool, 0, 9, trials=40, claims="epsilon", store=Store(None, {}, b"secret"))
    assert results[0] != results[1] == results[2] == whole


def test_a_refuted_claim_ends_the_audit_unless_asked_to_go_on():
    pool = Gaussian(0.05)
    stopped, whole = (audit(pool, 0, 2, trials=60, stop_early=stop) for stop in (True, False))
    assert (stopped.verdict, stopped.scrutiny.stopped) == ("violation", "refuted")
    assert stopped.evidence["models"] < 20 < whole.evidence["models"]
    assert 2 < stopped.epsilon_lower < whole.epsilon_lower <= whole.epsilon_ceiling
    assert whole.evidence["growth"][: len(stopped.evidence["growth"])] == stopped.evidence["growth"]


def test_too_little_noise_under_a_generous_claim_is_not_as_claimed():
    pool = Gaussian(0.5)
    assert audit(pool, 0, 9, trials=100).verdict == "not as claimed"
    assert audit(pool, 0, 9, trials=100, claims="epsilon").verdict not in ACCUSING


def test_a_claim_that_the_accountant_does_not_support_is_inconclusive():
    result = audit(Gaussian(1), 0, GAUSSIAN_EPSILON - 0.1, trials=60)
    assert result.scrutiny.noise_caught is not None
    assert result.verdict == "inconclusive"


def test_a_factor_has_a_mean_of_one_when_the_claim_is_met_exactly():
    """All outcomes of one guess on one candidate, under a mechanism that uses up ε and δ."""
    epsilon, delta, bias, alarm = 1.0, 0.01, 0.3, 0.1
    game = betting.Game(bias / (1 - bias), bias, 1, np.ones(1), np.array([0.5]))
    right, wrong = bias * (math.e * alarm + delta), (1 - bias) * alarm
    tally = betting.Tally(np.array([[1], [0], [0]]), np.array([[0], [1], [0]]))
    factors = np.exp(game.log_factors(tally, game.under(epsilon, delta))).ravel()
    assert factors @ [right, wrong, 1 - right - wrong] == pytest.approx(1)


@pytest.mark.slow
def test_a_groups_curve_is_dp_accountings():
    from dp_accounting.pld.privacy_loss_distribution import from_mixture_gaussian_mechanism

    chances, epsilons = stats.binom.pmf(range(4), 3, 0.1), np.array([0, 0.5, 2, 5])
    step = from_mixture_gaussian_mechanism(
        2.0, [0, 1, 2, 3], chances, value_discretization_interval=0.005
    )
    found = groups.group_deltas(Spend(0.1, 2.0, 100), 3, epsilons)
    assert found == pytest.approx(step.self_compose(100).get_delta_for_epsilon(epsilons), rel=0.01)


def test_a_large_crowd_hides_its_coin_as_a_gaussian_of_the_same_variance_does():
    shift = 2 * 3 * 0.04 * math.sqrt(600 / (1.3**2 + 203 * 0.04 * 0.96))
    found = groups.crowd_advantage(Spend(0.04, 1.3, 600), 3, 100)
    assert found == pytest.approx(2 * special.ndtr(shift / 2) - 1, abs=0.01)
