"""The paired audit: calibrate on some trials, then count hits on fresh ones."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tfaudit.attacks.base import Candidate
from tfaudit.audits import calibration, repeats
from tfaudit.audits.calibration import Choice
from tfaudit.audits.evidence import PairedHits
from tfaudit.audits.planning import Planner
from tfaudit.audits.results import AuditResult
from tfaudit.audits.settings import DEFAULT_TRIALS, Settings
from tfaudit.bounds import curves, lower
from tfaudit.bounds.looks import Look, plan_looks, trials_to_refute
from tfaudit.errors import SettingError
from tfaudit.mechanism import accounting
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Arm, Observation
from tfaudit.trials.runner import OutOfTimeError, Request, TrialRunner

_TIMING_TRIALS = 4
_TUNING_SHARE = 4  # Candidates are compared on this fraction of the calibration trials.


def announce(settings: Settings, claim: float) -> str:
    """What the audit can show at best, said before it starts."""
    size, trials = settings.poison_size[0], settings.trials or DEFAULT_TRIALS
    may_stop = settings.stop_early or settings.time_budget is not None
    last = plan_looks(trials, settings.alpha, may_stop=may_stop)[-1]
    ceiling = last.ceiling(settings.delta, size)
    text = f"With {trials:,} trials a side, a perfect attack would prove ε ≥ {ceiling:.2f}."
    if len(settings.poison_size) > 1:
        text = f"{text[:-1]} at poison size {size}, and less at a larger one."
    if settings.time_budget and not settings.trials:
        text = f"As many trials as fit in {settings.time_budget:g} s will run."
    needed = math.isfinite(claim) and trials_to_refute(claim, settings.alpha, settings.delta, size)
    if not needed:
        return f"{text} No number of trials can refute the claim ε = {claim:.3g}."
    return f"{text} Refuting the claim ε = {claim:.3g} takes at least {needed:,}."


@dataclasses.dataclass
class PairedAudit:
    """One audit of one attack's candidates.

    Attributes:
        make_arm: (name, candidate, changed records) → the arm that trains on them.
        fit: whether a score is fitted to all features, or the attack's own is used.
        deadline: on the monotonic clock.
    """

    runner: TrialRunner
    candidates: Sequence[Candidate]
    make_arm: Callable[[str, Candidate, Change], Arm]
    config: DPConfig
    settings: Settings
    claim: float
    fit: bool
    deadline: float = math.inf

    def run(self) -> tuple[AuditResult, Candidate]:
        planner = Planner(self.runner, self.settings, self.deadline)
        try:
            choice = self._kept(self._calibrate(planner))
            looks = self._count(choice, planner)
        except OutOfTimeError:
            raise SettingError(
                f"time_budget ran out after {self.runner.models_used} models, before any could be "
                "counted. Allow more time."
            ) from None
        return self._result(choice, looks), self.candidates[choice.candidate]

    def _requests(self, phase: str, index: int, size: int, count: int) -> list[Request]:
        candidate, neighbours = self.candidates[index], self.settings.neighbours
        # A few missing records look like none, so calibration shares one side among all sizes.
        shared = phase == "calibration" and not neighbours.flips
        sizes = size, self.settings.poison_size[0] if shared else size
        return [
            Request(
                self.make_arm(
                    f"{phase}/{index}/{name}/{k}", candidate, candidate.sides(k, neighbours)[side]
                ),
                count,
                functools.partial(_features, candidate, self.fit),
            )
            for side, (name, k) in enumerate(zip(("with", "without"), sizes, strict=True))
        ]

    def _samples(self, pairs: list[tuple[int, int]], count: int) -> list[calibration.Sample]:
        requests = [r for pair in pairs for r in self._requests("calibration", *pair, count)]
        rows = [table[:, :-1] for table in self.runner.observe(requests, self.deadline)]
        return [
            calibration.Sample(size, *rows[2 * at : 2 * at + 2])
            for at, (_, size) in enumerate(pairs)
        ]

    def _kept(self, choice: Choice) -> Choice:
        """Once trials are counted, the choices stand: choosing again would be a second look."""
        if not (kept := self.runner.store.sealed_note("test")):
            scorer = choice.scorer.weights.tolist(), choice.scorer.broken
            kept = choice.candidate, choice.size, scorer, choice.threshold, choice.curve_threshold
            self.runner.store.set_sealed_note("test", kept)
        candidate, size, (weights, broken), *thresholds = kept
        return Choice(candidate, size, calibration.Scorer(np.array(weights), broken), *thresholds)

    def _calibrate(self, planner: Planner) -> Choice:
        settings, sizes = self.settings, self.settings.poison_size
        look, count = planner.calibration(lambda: self._samples([(0, sizes[0])], _TIMING_TRIALS))
        tuning = max(count // _TUNING_SHARE, min(count, 8)) if len(self.candidates) > 1 else 0
        arms = 2 * len(sizes) if settings.neighbours.flips else len(sizes) + 1
        models = 2 * tuning * (len(self.candidates) - 1) + arms * count
        self.runner.progress.expect(
            self.runner.models_used + models + 2 * (settings.trials or look.trials)
        )

        index = 0
        if tuning:  # At a larger size, where few trials tell candidates apart.
            pairs = [(at, sizes[len(sizes) // 2]) for at in range(len(self.candidates))]
            merits = [calibration.separation(s, self.fit) for s in self._samples(pairs, tuning)]
            index = int(np.argmax(merits))
        samples = self._samples([(index, size) for size in sizes], count)
        return calibration.choose(index, samples, self.fit, look, settings.delta)

    def _count(self, choice: Choice, planner: Planner) -> list[Look]:
        """Runs the counted trials. Returns the looks taken, those of earlier runs included."""
        settings, store = self.settings, self.runner.store
        taken = [Look(*look) for look in store.note("looks", [])]
        plan = planner.looks(taken)
        self.runner.progress.expect(self.runner.models_used + 2 * plan[-1].trials)

        for look in plan:
            try:
                self._scores(choice, look.trials)
            except OutOfTimeError:
                if look is plan[0]:
                    raise
                break
            if look not in taken:
                taken.append(look)
                store.set_note("looks", taken)
            if settings.stop_early:
                counts, _ = self._hits(choice, look)
                if counts.epsilon(settings.delta, choice.size) > self.claim:
                    break
        return sorted(look for look in taken if look.trials <= plan[-1].trials)

    def _scores(self, choice: Choice, trials: int) -> tuple[np.ndarray, np.ndarray, float]:
        """The scores with and without the poison, and the mean accuracy."""
        requests = self._requests("counted", choice.candidate, choice.size, trials)
        with_, without = self.runner.observe(requests, self.deadline)
        accuracy = float(np.mean([with_[:, -1], without[:, -1]]))
        return choice.scorer(with_[:, :-1]), choice.scorer(without[:, :-1]), accuracy

    def _hits(self, choice: Choice, look: Look) -> tuple[lower.Counts, lower.Counts]:
        """The counts at the two thresholds. Trials that repeat each other count once."""
        with_, without, _ = self._scores(choice, look.trials)
        arms = self.runner.trials_so_far()
        requests = self._requests("counted", choice.candidate, choice.size, look.trials)
        sides = [arms.pop(request.arm.name)[: look.trials] for request in requests]
        earlier = [trial for trials in arms.values() for trial in trials]
        counted = repeats.independent(sides, earlier, self.runner.workers)
        count = functools.partial(lower.count_independent_hits, (with_, without), counted)
        return count(choice.threshold, look.alpha), count(choice.curve_threshold, look.alpha)

    def _result(self, choice: Choice, looks: list[Look]) -> AuditResult:
        delta, neighbours = self.settings.delta, self.settings.neighbours
        with_, without, accuracy = self._scores(choice, looks[-1].trials)
        counts, curve_counts = zip(*(self._hits(choice, look) for look in looks), strict=True)
        best, last = max(reversed(counts), key=lambda c: c.epsilon(delta, choice.size)), counts[-1]
        rates = max((c.rates() for c in curve_counts), key=curves.gaussian_shift)
        noise = curves.noise_at_most(self.config, neighbours, choice.size, rates)
        epsilon_curve = 0.0
        if math.isfinite(noise):
            run = dataclasses.replace(self.config, noise_multiplier=noise)
            epsilon_curve = accounting.epsilon_upper_bound(run, delta, neighbours)
        return AuditResult(
            epsilon_lower=best.epsilon(delta, choice.size),
            epsilon_upper=accounting.epsilon_upper_bound(self.config, delta, neighbours),
            epsilon_ceiling=max(c.perfect().epsilon(delta, choice.size) for c in counts),
            claimed_epsilon=self.claim,
            evidence=PairedHits(
                **best._asdict(),
                poison_size=choice.size,
                threshold=choice.threshold,
                at_ceiling=best == best.perfect(),
                broken_models=int(np.isinf([with_, without]).sum()),
                repeated_models=2 * looks[-1].trials - last.trials_with - last.trials_without,
                looks=list(counts),
                poison=self.candidates[choice.candidate].about,
            ),
            curve_based={"epsilon_claimed_curve": epsilon_curve, "noise_multiplier_at_most": noise},
            scores_with=with_.tolist(),
            scores_without=without.tolist(),
            accuracy=accuracy,
        )


def _features(candidate: Candidate, fit: bool, seen: Observation) -> np.ndarray:
    """What a score may be made of, and then the accuracy."""

    def from_outputs(logits: np.ndarray) -> np.ndarray:
        if fit and candidate.query.contrast is not None:
            margins = (candidate.query.contrast * logits).sum(1, dtype=float)
            return np.array([margins.sum(), margins[0]])
        score = np.asarray(candidate.score(logits.astype(float)))
        if score.size != 1 or score.dtype.kind not in "biuf":
            raise SettingError(f"The score must return one number, not {score!r}.")
        return score.astype(float).ravel()

    with np.errstate(invalid="ignore", over="ignore"):
        features = from_outputs(seen.logits)
        if seen.start_logits is not None:
            features -= from_outputs(seen.start_logits)
    changes = () if seen.weight_changes is None else seen.weight_changes
    return np.array([*features, *changes, seen.accuracy])
