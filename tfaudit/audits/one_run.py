"""The one-run audit: train once with half the canaries, and guess which."""

from collections.abc import Callable

import numpy as np
from scipy import special, stats

from tfaudit.attacks.canaries import CanarySet
from tfaudit.audits import power
from tfaudit.audits.evidence import CoinGuesses
from tfaudit.audits.results import AuditResult, Scrutiny
from tfaudit.audits.settings import Settings
from tfaudit.audits.threat_model import ThreatModel
from tfaudit.bounds import one_run
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Arm
from tfaudit.trials.runner import Request

_SCORES_KEPT = 10_000


def _bound(
    canaries: CanarySet, correct: np.ndarray, settings: Settings
) -> tuple[float, one_run.Guesses]:
    if not canaries.guesses_all:
        return one_run.best_steinke_epsilon(correct, settings.alpha, settings.delta)
    guesses = one_run.Guesses(len(correct), len(correct), int(correct.sum()))
    return one_run.steinke_epsilon(guesses, settings.alpha, settings.delta), guesses


def _scrutiny(
    threat: ThreatModel, canaries: CanarySet, scores: np.ndarray, included: np.ndarray
) -> Scrutiny:
    """Only the claimed ε is tested. Would normal scores have refuted it, without the noise?"""
    signal, settings = power.Signal.between(scores[included], scores[~included]), threat.settings
    ideal = threat.config.ideal_signal * (1 if settings.neighbours.blanks else 2)
    noiseless = power.signal_with(0, signal.surely, power.rest_beside(signal.surely, ideal))
    margins = np.random.default_rng(0).normal(noiseless / 2, size=len(scores))
    epsilon, _ = _bound(canaries, margins[np.argsort(-np.abs(margins))] > 0, settings)
    return Scrutiny(signal=signal.size, noise_caught=0.0 if epsilon > threat.claim else None)


def audit_one_run(
    threat: ThreatModel,
    canaries: CanarySet,
    make_arm: Callable[[str, Change, np.ndarray | None], Arm],
) -> AuditResult:
    runner, settings = threat.runner, threat.settings
    total = canaries.runs * canaries.size
    ceiling, _ = _bound(canaries, np.ones(total, bool), settings)
    runner.progress.say(f"With {total:,} canaries, a perfect attack would prove ε ≥ {ceiling:.2f}.")
    runner.progress.expect(canaries.runs)

    rng = np.random.default_rng([settings.seed, *b"coins"])
    coins = rng.random((canaries.runs, canaries.size)) < 0.5
    requests = [
        Request(
            make_arm(f"run/{run}", *canaries.include(thrown)),
            1,
            lambda seen: np.append(canaries.score(seen), seen.accuracy),
        )
        for run, thrown in enumerate(coins)
    ]
    table = np.concatenate(runner.observe(requests))
    scores, included = table[:, :-1].ravel(), coins.ravel()

    curve_based = {}
    if canaries.guesses_all:
        correct = (scores > 0) == included
    else:
        correct = one_run.correct_by_confidence(scores, included)
        curve_based = one_run.curve_based(
            correct, settings.alpha, settings.delta, canaries.own_noise
        )
    epsilon, guesses = _bound(canaries, correct, settings)
    sides = [scores[included], scores[~included]]
    if not threat.may_show:  # A score is one record's loss, or one weight: keep only their order.
        ranks = special.ndtri(stats.rankdata(scores, nan_policy="omit") / (len(scores) + 1))
        sides = [np.sort(ranks[included]), np.sort(ranks[~included])]
    with_, without = (side[:: len(side) // _SCORES_KEPT + 1].tolist() for side in sides)
    return AuditResult(
        epsilon_lower=epsilon,
        epsilon_upper=threat.epsilon_upper,
        epsilon_ceiling=ceiling,
        claimed_epsilon=threat.claim,
        evidence=CoinGuesses(
            canaries=guesses.canaries,
            guesses=guesses.made,
            correct=guesses.correct,
            at_ceiling=epsilon >= ceiling > 0,
            broken_models=int(np.isnan(table).any(1).sum()),
        ),
        scrutiny=_scrutiny(threat, canaries, scores, included),
        curve_based=curve_based,
        scores_with=with_,
        scores_without=without,
        accuracy=float(table[:, -1].mean()),
    )
