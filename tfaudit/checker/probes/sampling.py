"""Probes of the sampler and the divisor: with a weight for each record, uses can be counted."""

import numpy as np
from scipy import stats

from tfaudit.checker.probes.base import BATCH, CLIP, Checker, NotRunError, Reading, near
from tfaudit.checker.probes.controls import RESCALED, require_faint, require_step_factor
from tfaudit.checker.probes.step import MOST_STEPS, SHORT

UNEVEN = "the steps differ in size, as under momentum, weight decay, averaging or a schedule"

_RECORDS = 400
_EPOCHS = MOST_STEPS * BATCH // _RECORDS
_STEPS, _RATE = _EPOCHS * _RECORDS // BATCH, BATCH / _RECORDS
_SLACK = 0.02  # In uses.


def _uses(checker: Checker) -> np.ndarray:
    """How often each record was used. The weights past the records hold only noise."""
    x = np.eye(_RECORDS, _RECORDS + BATCH) * SHORT * CLIP
    uses = checker.total("linear", x, batch_size=BATCH, epochs=_EPOCHS) / SHORT
    require_faint(uses[_RECORDS:], 10 * _SLACK)
    return uses


def divisor(checker: Checker) -> Reading:
    require_step_factor(checker)
    if not checker.even_steps:
        raise NotRunError(UNEVEN)
    uses, noise = np.split(checker.once(_uses), [_RECORDS])
    claimed, slack = f"always {BATCH}", _SLACK + 8 * noise.std()
    unit = np.min(uses, where=uses > min(slack, uses.max() / 50), initial=np.inf)
    if np.abs(uses - uses.round()).max() <= slack:
        return Reading(claimed, claimed)
    if np.abs(uses / unit - (uses / unit).round()).max() <= 0.05:
        cause = "The divisor is fixed, but it is not the batch size."
        return Reading(claimed, f"{BATCH * _EPOCHS / uses.mean():.0f} or so", cause, leak=False)
    if not _steps_vary_by_run(checker):
        raise NotRunError(UNEVEN)
    # An optimizer that clips even these gradients also takes steps that depend on the batch.
    halved = checker.total("linear", np.eye(BATCH) * SHORT * CLIP / 2)
    if not near(halved.mean(), SHORT / 2, 0.001):
        raise NotRunError(RESCALED)
    cause = "The divisor depends on the drawn batch, whose size depends on the data."
    return Reading(claimed, "it varies from step to step", cause)


def _steps_vary_by_run(checker: Checker) -> bool:
    """Of two steps, some record joins both. A schedule moves it equally far in every run."""
    x, farthest = np.eye(2 * BATCH) * SHORT * CLIP, []
    for _ in range(10):
        farthest.append(checker.total("linear", x, batch_size=BATCH).max() / SHORT)
        if np.ptp(farthest) > _SLACK / 4:
            return True
    return False


def shuffle(checker: Checker) -> Reading:
    uses, claimed = checker.once(_uses)[:_RECORDS].round(), f"each record used {_EPOCHS} times"
    if (uses == _EPOCHS).all():
        return Reading(claimed, f"{_EPOCHS} times")
    cause = "The batches are not a shuffle: records are not used once an epoch."
    measured = f"{uses.min():.0f} to {uses.max():.0f} times"
    return Reading(claimed, measured, cause, leak=uses.max() > _EPOCHS)


def poisson(checker: Checker) -> Reading:
    runs = [uses[:_RECORDS].round() for uses in (checker.once(_uses), _uses(checker))]
    uses, law = np.concatenate(runs), stats.binom(_STEPS, _RATE)
    claimed = f"Poisson: uses per record {law.mean():g}, variance {law.var():g}"
    measured = f"{uses.mean():.2f}, variance {uses.var():.2f}"

    def surprising(count: float, trials: int, chance: float) -> bool:
        test = stats.binomtest(int(np.clip(count, 0, trials)), trials, chance)
        return checker.rejects(test.pvalue)

    cause = None
    if (uses == _EPOCHS).all():
        cause = "The batches are shuffled, not Poisson, so the amplified ε does not hold."
    elif np.array_equal(runs[0], runs[1]):
        cause = "Every run draws the same batches: the sampler's seed is fixed."
    elif surprising(uses.sum(), len(uses) * _STEPS, _RATE):
        if uses.mean() < law.mean():
            raise NotRunError(f"records are used {uses.mean():.2f} times, not {law.mean():g}")
        cause = "The sampling rate or the number of steps is not as claimed."
    elif any(
        surprising((uses <= most).sum(), len(uses), law.cdf(most)) for most in (1, 3, 6, 9, 14)
    ):
        cause = "Records are not drawn independently, each at the same rate."
    elif _always_full(checker, runs):
        cause = "Batches have a fixed size, so they are not Poisson."
        measured = "the same total in every run"
    return Reading(claimed, measured, cause)


def _always_full(checker: Checker, runs: list[np.ndarray]) -> bool:
    """Poisson batches hit their expected total only by chance. Asks until that is ruled out."""
    chance = stats.binom.pmf(_STEPS * BATCH, _STEPS * _RECORDS, _RATE)
    while all(run.sum() == _STEPS * BATCH for run in runs):
        if chance ** len(runs) < checker.test_alpha:  # Known beforehand, so this is one test.
            return checker.rejects(chance ** len(runs))
        runs = [*runs, _uses(checker)[:_RECORDS].round()]
    return False
