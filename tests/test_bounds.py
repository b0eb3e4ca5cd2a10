"""The bounds against known values, and against mechanisms whose exact ε is known."""

import math

import dp_accounting
import numpy as np
import pytest
from scipy import special, stats

import tfaudit
from tfaudit.bounds import curves, lower, one_run
from tfaudit.mechanism.neighbours import ADD, neighbours_named

DELTA = 1e-5
FASHION = tfaudit.DPConfig(records=6000)


def scores(hits, trials):
    return (np.arange(trials) < hits).astype(float)


@pytest.mark.parametrize(
    ("hits_with", "hits_without", "trials", "alpha", "size", "delta", "expected"),
    [
        (500, 0, 500, 0.01, 1, 0, 4.5419),
        (100, 0, 100, 0.05, 1, 1e-5, 3.2813),
        (400, 50, 500, 0.05, 1, 1e-5, 1.7709),
        (400, 50, 500, 0.05, 2, 1e-5, 0.8854),
        (400, 50, 500, 0.05, 4, 1e-2, 0.4140),
        (490, 250, 500, 0.05, 1, 1e-5, 2.5243),
        (250, 250, 500, 0.05, 1, 1e-5, 0),
    ],
)
def test_reference_values(hits_with, hits_without, trials, alpha, size, delta, expected):
    sides = scores(hits_with, trials), scores(hits_without, trials)
    assert tfaudit.epsilon_lower_bound(*sides, alpha, delta, size, 0.5) == pytest.approx(
        expected, abs=6e-5
    )


@pytest.mark.parametrize(
    ("noise", "added", "replaced"),
    [
        (5.02, 0.74, 1.55),
        (2.68, 1.54, 3.13),
        (1.55, 3.17, 5.94),
        (1.01, 6.49, 10.49),
        (0.73, 13.24, 18.38),
    ],
)
def test_upper_bounds_of_the_papers_runs(noise, added, replaced):
    config = tfaudit.DPConfig(noise_multiplier=noise, records=6000)
    found = [tfaudit.epsilon_upper_bound(config, neighbours=n) for n in ("add", "replace", "flip")]
    assert found == pytest.approx([added, replaced, replaced], abs=0.006)


@pytest.mark.parametrize(
    ("noise", "batch", "epochs"), [(0.5, 60, 3), (1.1, 6, 20), (30, 250, 24), (3, 3000, 40)]
)
def test_the_coarser_grid_agrees_with_the_accountants_default(noise, batch, epochs):
    config = tfaudit.DPConfig(1.0, noise, batch, epochs, records=6000)
    event = dp_accounting.PoissonSampledDpEvent(batch / 6000, dp_accounting.GaussianDpEvent(noise))
    expected = dp_accounting.pld.PLDAccountant().compose(event, config.steps).get_epsilon(DELTA)
    assert tfaudit.epsilon_upper_bound(config) == pytest.approx(expected, rel=2e-3)


def test_shuffling_gets_no_amplification_and_no_noise_no_guarantee():
    config = tfaudit.DPConfig(noise_multiplier=4.0, epochs=16, sampling="shuffle", records=6000)
    assert tfaudit.epsilon_upper_bound(config) == pytest.approx(4.377, abs=0.002)
    assert tfaudit.epsilon_upper_bound(config, neighbours="replace") == pytest.approx(
        9.997, abs=0.005
    )
    assert curves.gaussian_epsilon(1, DELTA) == pytest.approx(
        dp_accounting.get_epsilon_gaussian(1, DELTA)
    )
    assert (
        tfaudit.epsilon_upper_bound(tfaudit.DPConfig(noise_multiplier=0, records=6000)) == math.inf
    )


@pytest.mark.parametrize("target", [0.1, 1, 8, 50])
def test_calibrated_noise_meets_its_target(target):
    assert (
        0.99 * target
        < tfaudit.epsilon_upper_bound(tfaudit.calibrate_noise(FASHION, target))
        <= target
    )


def randomised_response(rng, bits, epsilon=1.0):
    """With a tie-breaker that tells nothing."""
    return (bits ^ (rng.random(len(bits)) > special.expit(epsilon))) + rng.random(len(bits)) / 2


MECHANISMS = {
    # Each with its ε at DELTA.
    "no signal": (lambda rng, bits: rng.normal(size=len(bits)), 0.0),
    "constant": (lambda rng, bits: np.ones(len(bits)), 0.0),
    "randomised response": (randomised_response, 1.0),
    "laplace": (lambda rng, bits: bits + rng.laplace(0, 2, len(bits)), 0.5),
    "gaussian": (lambda rng, bits: bits + rng.normal(0, 2, len(bits)), 1.993),
}


@pytest.mark.parametrize("trials", [5, 400])
@pytest.mark.parametrize("name", MECHANISMS)
def test_searching_for_a_threshold_is_paid_for(name, trials):
    (mechanism, truth), rng = MECHANISMS[name], np.random.default_rng(0)
    sides = np.ones(trials, bool), np.zeros(trials, bool)
    bounds = [
        tfaudit.epsilon_lower_bound(*(mechanism(rng, s) for s in sides), alpha=0.2)
        for _ in range(150)
    ]
    assert np.mean(np.array(bounds) > truth) <= 0.2
    assert trials == 5 or np.median(bounds) >= truth / 10


def test_order_does_not_matter_and_nan_is_a_hit():
    rng = np.random.default_rng(0)
    with_, without = rng.normal(2, 1, 300), rng.normal(0, 1, 200)
    assert (
        tfaudit.epsilon_lower_bound(with_, without)
        == tfaudit.epsilon_lower_bound(np.sort(with_), without[::-1])
        > 1
    )
    broken = np.full(100, np.nan)
    assert tfaudit.epsilon_lower_bound(broken, np.zeros(100), threshold=0.5) == pytest.approx(
        3.2813, abs=1e-4
    )
    assert tfaudit.epsilon_lower_bound(broken, np.zeros(100)) > 2.9
    assert tfaudit.epsilon_lower_bound(broken, broken) == 0


@pytest.mark.parametrize(
    "bad",
    [
        {"scores_with": []},
        {"scores_with": ["a"]},
        {"alpha": 1},
        {"delta": -1},
        {"group_size": 0},
        {"threshold": np.nan},
    ],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(tfaudit.SettingError, match=next(iter(bad))):
        tfaudit.epsilon_lower_bound(**{"scores_with": [1], "scores_without": [0], **bad})


def test_the_claimed_curve_is_the_gaussian_one_for_full_batches():
    config, rates = (
        tfaudit.DPConfig(noise_multiplier=4.0, batch_size=10, epochs=4, records=10),
        np.linspace(0.01, 0.9, 9),
    )
    for neighbours, size, shift in [("add", 1, 0.5), ("add", 3, 1.5), ("flip", 1, 1.0)]:
        exact = special.ndtr(special.ndtri(rates) + shift)
        allowed = curves.allowed_hit_rate(config, neighbours_named(neighbours), size, rates)
        assert np.all(allowed >= exact - 1e-9)
        np.testing.assert_allclose(allowed, exact, atol=2e-3)
    seen = lower.Rates(special.ndtr(np.array(0.5)), special.ndtr(np.array(-0.5)))
    assert curves.noise_at_most(config, ADD, 1, seen) == pytest.approx(2.0, rel=0.005)


@pytest.mark.slow
def test_the_noise_bound_errs_in_at_most_alpha_of_repeats():
    """Against the sum of a record's noisy uses under Poisson sampling."""
    config, rng = (
        tfaudit.DPConfig(noise_multiplier=3.0, batch_size=5, epochs=6, records=10),
        np.random.default_rng(0),
    )
    bounds = []
    for _ in range(15):
        noise = rng.normal(0, 3 * math.sqrt(12), (2, 2000))
        counts = lower.count_hits(noise[0] + rng.binomial(12, 0.5, 2000), noise[1], 3.0, 0.2)
        bounds.append(curves.noise_at_most(config, ADD, 1, counts.rates()))
    assert np.mean(np.array(bounds) < 3) <= 0.2
    assert np.median(bounds) < 3.6


def guesses_of(mechanism, rng, canaries):
    coins = rng.random(canaries) < 0.5
    return one_run.correct_by_confidence(mechanism(rng, coins), coins)


@pytest.mark.parametrize("name", MECHANISMS)
def test_the_one_run_bound_errs_in_at_most_alpha_of_repeats(name):
    (mechanism, truth), rng = MECHANISMS[name], np.random.default_rng(0)
    bounds = [
        one_run.best_steinke_epsilon(guesses_of(mechanism, rng, 1000), 0.2, DELTA)[0]
        for _ in range(60)
    ]
    assert np.mean(np.array(bounds) > truth) <= 0.2
    assert np.median(bounds) >= truth / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shift", "canaries"), [(0, 100), (0.3, 3000), (1, 100), (1, 3000), (3, 1000)]
)
def test_the_curve_based_one_run_bounds_err_in_at_most_alpha_of_repeats(shift, canaries):
    rng, alpha, repeats = np.random.default_rng(0), 0.1, 250
    runs = [
        guesses_of(lambda r, coins: shift * coins + r.normal(size=canaries), rng, canaries)
        for _ in range(repeats)
    ]
    # The rank test is nearly exact, so its error rate is allowed its own sampling error.
    errors = sum(one_run.independent_noise_shift(correct, alpha) > shift for correct in runs)
    assert errors <= stats.binom.ppf(0.99, repeats, alpha)
    assert (
        np.mean([one_run.best_mahloujifar_shift(correct, alpha) > shift for correct in runs[:60]])
        <= alpha
    )


def test_only_the_rank_bound_needs_independent_noise():
    """Randomised response at one random level for all canaries is 1-Gaussian DP for each."""
    rng = np.random.default_rng(0)
    levels = np.abs(rng.normal(0.5, 1, 100))
    runs = [
        guesses_of(lambda r, coins, e=level: randomised_response(r, coins, e), rng, 2000)
        for level in levels
    ]
    assert np.mean([one_run.best_mahloujifar_shift(correct, 0.05) > 1 for correct in runs]) <= 0.05
    assert np.mean([one_run.independent_noise_shift(correct, 0.05) > 1 for correct in runs]) > 0.2


# Computed by jax_privacy.auditing on the same guesses, at α = 0.05 and δ = 1e-5.
@pytest.mark.parametrize(
    ("guesses", "steinke", "mahloujifar"),
    [
        ((1000, 100, 90), 1.6261, 2.4564),
        ((10000, 300, 291), 2.8604, 3.8359),
        ((10000, 1500, 1380), 2.2788, 3.2724),
        ((100000, 1510, 1439), 2.6759, 3.3091),
        ((500, 500, 500), 5.101, 11.1448),
        ((2000, 2000, 1200), 0.3292, 0.6096),
        ((100, 20, 11), 0.0, 0.0),
    ],
)
def test_one_run_bounds_agree_with_jax_privacy(guesses, steinke, mahloujifar):
    guesses = one_run.Guesses(*guesses)
    assert one_run.steinke_epsilon(guesses, 0.05, DELTA) == pytest.approx(steinke, abs=1e-3)
    shift = one_run.mahloujifar_shift(guesses, 0.05)
    assert curves.gaussian_epsilon(shift, DELTA) == pytest.approx(mahloujifar, abs=2e-3)


@pytest.mark.parametrize(
    "scores",
    [
        np.zeros(1000),
        np.full(1000, np.nan),
        np.full(1000, np.inf),
        np.tile([0, 0, 0, 1], 250),
        np.tile([-1, 1], 500),
        np.tile([np.nan, np.nan, 0.5, -np.inf], 250),
    ],
)
def test_order_never_breaks_a_tie(scores):
    coins = np.arange(1000) >= 500
    for included in (coins, ~coins):
        bounds = tfaudit.one_run_bounds(scores, included, independent_noise=True)
        assert set(bounds.values()) == {0}


def test_tied_scores_prove_what_they_show_in_any_order():
    rng = np.random.default_rng(0)
    for share in (0.48, 0.52):  # Either of the two values may be the median.
        coins = np.arange(2000) < share * 2000
        scores, order = coins ^ (rng.random(2000) < special.expit(-3)), rng.permutation(2000)
        bounds = tfaudit.one_run_bounds(scores, coins)
        assert bounds == tfaudit.one_run_bounds(scores[order], coins[order])
        assert 2.5 < bounds["epsilon_lower"] < 3
    assert tfaudit.one_run_bounds(np.zeros(100), np.zeros(100))["epsilon_lower"] == 0


def test_unfair_coins_prove_nothing():
    rng = np.random.default_rng(0)
    with pytest.raises(tfaudit.SettingError, match="fair coins"):
        tfaudit.one_run_bounds(rng.random(2000) < 0.1, rng.random(2000) < 0.1)
