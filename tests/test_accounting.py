"""The accountant's ε is never below the truth, which is found here by other means."""

import math

import numpy as np
import pytest
from scipy import optimize, special, stats

import tfaudit
from tfaudit import SettingError
from tfaudit.mechanism import accounting, composition
from tfaudit.mechanism.neighbours import ADD, neighbours_named
from tfaudit.mechanism.samplers.base import Spend

DIGITS = tfaudit.DPConfig(records=1797)


def true_delta(spends, epsilon, neighbours="add"):
    """Inverts the loss's Laplace transform by quadrature: no lattice and no FFT. For many steps."""
    x = np.arange(-10, 30, 0.04)

    def log_density(rate, mean):
        shifted = np.logaddexp(math.log1p(-rate), math.log(rate) + mean * (x - mean / 2))
        return stats.norm.logpdf(x) + shifted

    def delta(up, down):
        steps = []
        for rate, noise, repeats in spends:
            first = log_density(rate, up / noise)
            loss = first - log_density(rate, -down / noise)
            steps.append((first - special.logsumexp(first), loss, repeats))

        def log_integrand(z):
            moments = sum(n * special.logsumexp(p + np.outer(z, loss), 1) for p, loss, n in steps)
            return moments - z * epsilon - np.log(z * (z + 1))

        orders = np.geomspace(0.01, 300, 120)
        order = orders[np.argmin(log_integrand(orders))]
        spread = math.sqrt(sum(n * np.exp(p) @ loss**2 for p, loss, n in steps))
        z = order + 1j * np.arange(0, 9 / spread, order / 80)
        values = np.exp(log_integrand(z)).real
        return (values.sum() - values[0] / 2) * order / 80 / math.pi

    return max(delta(1, 0), delta(0, 1)) if neighbours == "add" else delta(1, 1)


@pytest.mark.parametrize("neighbours", ["add", "replace"])
@pytest.mark.parametrize(
    ("spend", "delta"),
    [
        (Spend(1e-4, 1.0, 10**6), 1e-12),
        (Spend(1e-3, 0.8, 24_000), 1e-9),
        (Spend(1e-3, 2.0, 10**7), 1e-15),
        (Spend(0.04, 1.1, 576), 1e-5),
        (Spend(0.04, 3.0, 5000), 1e-60),
    ],
)
def test_epsilon_is_just_above_the_truth(spend, delta, neighbours):
    epsilon = accounting.epsilon_spent([spend], delta, neighbours_named(neighbours))
    at, below = (true_delta([spend], share * epsilon, neighbours) for share in (1, 0.96))
    assert 0 < at <= delta < below


@pytest.mark.parametrize("delta", [1e-3, 1e-15, 1e-200])
@pytest.mark.parametrize(
    ("rate", "noise", "repeats"), [(1, 4, 16), (1, 0.1, 30), (1, 200, 1), (0.01, 0.7, 1)]
)
def test_one_gaussian_is_just_above_its_closed_form(rate, noise, repeats, delta):
    shift = math.sqrt(repeats) / noise

    def log_excess(unsampled):
        first, second = special.log_ndtr(-unsampled / shift + np.array([shift, -shift]) / 2)
        return first + math.log(-rate * math.expm1(unsampled + second - first) / delta)

    unsampled = optimize.brentq(log_excess, 0, shift * (shift + 35))
    exact = unsampled + math.log(rate + (1 - rate) * math.exp(-unsampled))
    assert exact <= accounting.epsilon_spent([Spend(rate, noise, repeats)], delta) <= exact * 1.002


def test_rounding_that_swamps_delta_raises_the_figure(monkeypatch):
    """With next to no tilt, the FFT is a plain one, and its error is far above δ."""
    spend, minimum = Spend(1e-4, 1.0, 10**6), composition._minimum

    def untilted(bound):
        chosen = getattr(bound, "__name__", "") == "_chernoff_bound"
        return (1e-6, bound(1e-6)) if chosen else minimum(bound)

    tight = accounting.epsilon_spent([spend], 1e-12)
    monkeypatch.setattr(composition, "_minimum", untilted)
    assert accounting.epsilon_spent([spend], 1.001e-12) > 1.5 * tight


@pytest.mark.slow
@pytest.mark.parametrize(("kinds", "within"), [(40, 0.999), (100, 0.98)])
def test_a_schedule_of_noise_is_just_above_the_truth(kinds, within):
    spends = [Spend(0.02, noise, 20) for noise in np.linspace(2, 1, kinds)]
    epsilon = accounting.epsilon_spent(spends, 1e-5)
    assert true_delta(spends, epsilon) <= 1e-5 < true_delta(spends, within * epsilon)


def test_thousands_of_spends_cost_a_bounded_number_of_transforms(monkeypatch):
    rng, sizes, rfft = np.random.default_rng(0), [], composition.fft.rfft
    monkeypatch.setattr(composition.fft, "rfft", lambda x: sizes.append(len(x)) or rfft(x))
    noises = rng.uniform(20, 40, 5000)
    exact = accounting.epsilon_spent([Spend(1.0, np.sum(noises**-2) ** -0.5, 1)], 1e-5)
    assert (
        exact <= accounting.epsilon_spent([Spend(1.0, n, 1) for n in noises], 1e-5) <= 1.02 * exact
    )
    spends = [
        Spend(rate, n / 20, 1)
        for rate, n in zip(rng.uniform(0.01, 0.02, 5000), noises, strict=True)
    ]
    gentlest, harshest = (
        accounting.epsilon_spent([Spend(*m, 5000)], 1e-5) for m in [(0.01, 2), (0.02, 1)]
    )
    sizes.clear()
    assert gentlest < accounting.epsilon_spent(spends, 1e-5) < harshest
    assert len(sizes) <= 128
    assert sum(sizes) < 5e6


def test_a_large_epsilon_is_met_or_refused_but_never_changed():
    config = tfaudit.calibrate_noise(DIGITS, 1000)
    assert 999 < tfaudit.epsilon_upper_bound(config) <= 1000
    with pytest.raises(SettingError, match=r"cannot spend ε = 1e\+06.* gives ε = \d"):
        tfaudit.calibrate_noise(DIGITS, 1e6)


def test_a_tiny_delta_is_met_or_named():
    config = tfaudit.calibrate_noise(DIGITS, 4, 1e-15)
    assert 3.99 < tfaudit.epsilon_upper_bound(config, 1e-15) <= 4
    with pytest.raises(SettingError, match="delta is 1e-300"):
        tfaudit.calibrate_noise(DIGITS, 4, 1e-300)
    with pytest.raises(SettingError, match="ε = 1e-06 at δ = 1e-15"):
        tfaudit.calibrate_noise(DIGITS, 1e-6, 1e-15)


@pytest.mark.slow
@pytest.mark.parametrize(("records", "batch_size"), [(10**8, 250), (1797, 1)])
def test_tiny_rates_calibrate_without_the_slow_distribution(monkeypatch, records, batch_size):
    monkeypatch.delattr(accounting, "loss_distribution")
    config = tfaudit.calibrate_noise(tfaudit.DPConfig(batch_size=batch_size, records=records), 4)
    assert 3.99 < tfaudit.epsilon_upper_bound(config) <= 4


def test_ordinary_noise_keeps_the_digits_by_which_stored_audits_are_known():
    def excess(noise):
        losses = accounting.loss_distribution((Spend(250 / 6000, noise, 576),), ADD)
        return losses.get_epsilon_for_delta(1e-5) - 4

    found = tfaudit.calibrate_noise(tfaudit.DPConfig(records=6000), 4).noise_multiplier
    assert found == accounting.least_noise(excess) == pytest.approx(1.33062030867, rel=1e-9)
