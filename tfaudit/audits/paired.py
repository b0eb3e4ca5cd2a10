"""The paired audit: calibrate on some trials, then bet on fresh ones."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from tfaudit.attacks.base import Candidate
from tfaudit.audits import calibration, power, repeats
from tfaudit.audits.calibration import Aim, Choice
from tfaudit.audits.evidence import PairedHits
from tfaudit.audits.power import Signal
from tfaudit.audits.results import AuditResult
from tfaudit.audits.settings import DEFAULT_TRIALS, MAX_TRIALS
from tfaudit.audits.threat_model import ThreatModel
from tfaudit.audits.wagers import Strategy, Wagers
from tfaudit.bounds import curves, lower
from tfaudit.bounds.betting import Game, Tally
from tfaudit.errors import SettingError
from tfaudit.mechanism import accounting
from tfaudit.mechanism.config import DPConfig
from tfaudit.mechanism.neighbours import Change
from tfaudit.trials.jobs import Arm, Observation
from tfaudit.trials.runner import OutOfTimeError, Request
from tfaudit.trials.stopping import REFUTED, Stop

_TIMING_TRIALS = 4
_TUNING_SHARE = 4  # Candidates are compared on this fraction of the calibration trials.
_FEWEST_TUNING_TRIALS = 8
_STAKES = np.array([0.15, 0.35, 0.6, 0.8, 0.93, 0.99])
# A round is one model from each side. The first two rules bet against ε, on the models that are
# flagged and on those that are not. The others do the same against tangents of the curve.
_TANGENTS = np.repeat([0.5, 0.3, 0.1, 0.03, 0.005], 2)
_ON_EPSILON = np.arange(len(_TANGENTS)) < 2


def _strategy(choice: Choice) -> Strategy:
    ones = np.ones((1, len(_TANGENTS)))
    on_epsilon = np.resize([9, 1] if choice.rare_alarms else [1, 9], ones.size) * _ON_EPSILON
    game = Game(1, 1, choice.size, ones[0], _STAKES)
    return Strategy(game, on_epsilon, ~_ON_EPSILON * 1, lambda _: _TANGENTS, Tally(ones, 0 * ones))


def _tally(with_flagged: np.ndarray, without_flagged: np.ndarray, repeated: bool = False) -> Tally:
    """From whether each side's model is flagged: a row for each round, a column for each rule."""
    on_flagged = np.arange(len(_TANGENTS)) % 2 == 0
    right = np.where(on_flagged, with_flagged, ~without_flagged)
    return Tally(right * 1.0, np.where(on_flagged, without_flagged, ~with_flagged) * 1.0, repeated)


def _simulate(signal: float, rounds: int) -> Tally:
    """Rounds with normal scores, and thresholds where calibration would put them."""
    cuts = np.where(_ON_EPSILON, max(signal / 2, -special.ndtri(min(3 / rounds, 0.5))), signal / 2)
    noise = np.random.default_rng(0).normal(size=(2, 4000, 1))
    return _tally(noise[0] + signal > cuts, noise[1] > cuts)


class PairedAudit:
    """One audit of one attack's candidates.

    Args:
        make_arm: (name, candidate, changed records) → the arm that trains on them.
        fit: whether a score is fitted to all features, or the attack's own is used.
    """

    def __init__(
        self,
        threat: ThreatModel,
        candidates: Sequence[Candidate],
        make_arm: Callable[[str, Candidate, Change], Arm],
        fit: bool,
    ) -> None:
        self.threat, self.candidates, self.make_arm, self.fit = threat, candidates, make_arm, fit
        self.runner, self.settings = threat.runner, threat.settings
        self.trials = self.settings.trials or (
            MAX_TRIALS if self.settings.time_budget else DEFAULT_TRIALS
        )

    def run(self) -> tuple[AuditResult, Candidate]:
        try:
            choice = self._kept(self._calibrate())
        except OutOfTimeError:
            raise self.threat.out_of_time() from None
        return self._count(choice), self.candidates[choice.candidate]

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
        rows = [table[:, :-1] for table in self.runner.observe(requests, self.threat.deadline)]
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
        made = calibration.Scorer(np.array(weights), broken)
        return Choice(candidate, size, made, thresholds[0], thresholds[1], choice.rare_alarms)

    def _plan(self) -> tuple[Aim, int]:
        """What choices aim at, and the trials for them. It is kept, so it never changes."""
        settings, store, trials = self.settings, self.runner.store, self.trials
        if not (plan := store.note("calibration")):
            if settings.time_budget is not None:
                self._samples([(0, settings.poison_size[0])], _TIMING_TRIALS)
                pace = max(store.note("seconds") / store.trial_count(), 1e-9)
                trials = max(
                    min(int(0.35 * (self.threat.deadline - time.monotonic()) / pace), trials), 1
                )
            usual = min(max(trials // 10, 40), 250, max(trials * 2 // 5, 2))
            usual *= 2 if len(settings.poison_size) == 1 else 1
            store.set_note("calibration", plan := [trials, settings.calibration_trials or usual])
        return Aim(plan[0], settings.alpha), plan[1]

    def _calibrate(self) -> Choice:
        settings, sizes, (aim, count) = self.settings, self.settings.poison_size, self._plan()
        tuning = max(count // _TUNING_SHARE, _FEWEST_TUNING_TRIALS)
        tuning *= len(self.candidates) > 1 and count >= tuning
        arms = 2 * len(sizes) if settings.neighbours.flips else len(sizes) + 1
        models = 2 * tuning * (len(self.candidates) - 1) + arms * count
        counted = aim.trials if settings.time_budget else self.trials
        self.runner.progress.expect(self.runner.models_used + models + 2 * counted)

        index = 0
        if tuning:  # At a larger size, where few trials tell candidates apart.
            pairs = [(at, sizes[len(sizes) // 2]) for at in range(len(self.candidates))]
            merits = [calibration.separation(s, self.fit) for s in self._samples(pairs, tuning)]
            index = int(np.argmax(merits))
        samples = self._samples([(index, size) for size in sizes], count)
        return calibration.choose(index, samples, self.fit, aim, settings.delta)

    def _count(self, choice: Choice) -> AuditResult:
        threat, runner, stop = self.threat, self.runner, Stop(self.threat.deadline_for_trials)
        wagers = Wagers(_strategy(choice), threat, threat.config, stop)
        earlier = (trial for trials in runner.trials_so_far().values() for trial in trials)
        watch, repeated = repeats.Repeats(2, earlier, runner.workers), 0
        cuts = np.where(_ON_EPSILON, choice.threshold, choice.curve_threshold)
        requests = self._requests("counted", choice.candidate, choice.size, self.trials)
        stored = min(runner.store.trial_count(request.arm.name) for request in requests)
        # To ask for fewer undoes no evidence.
        requests = [request._replace(trials=max(self.trials, stored)) for request in requests]
        scores: list[np.ndarray] = []
        accuracy = 0.0
        with stop.on_interrupt(lambda: bool(scores)):
            for trials, lost in runner.rounds(requests, stop):
                if stop.reason != REFUTED:
                    rows, copies = np.array([t.numbers for t in trials]), watch.count_in(trials)
                    scores.append(choice.scorer(rows[:, :-1]))
                    accuracy += rows[:, -1].mean()
                    repeated += copies
                    with_, without = scores[-1][:, None, None] > cuts
                    wagers.add(_tally(with_, without, bool(copies)), forfeited=lost)
        if not scores:
            raise threat.out_of_time()

        with_, without = np.transpose(scores)
        counts = lower.count_hits(with_, without, choice.threshold, self.settings.alpha)
        ideal = (
            choice.size * threat.config.ideal_signal * (2 if self.settings.neighbours.flips else 1)
        )
        return AuditResult(
            epsilon_lower=wagers.bound.epsilon,
            epsilon_upper=threat.epsilon_upper,
            epsilon_ceiling=wagers.ceiling,
            claimed_epsilon=threat.claim,
            evidence=PairedHits(
                **counts._asdict(),
                poison_size=choice.size,
                threshold=choice.threshold,
                at_ceiling=counts == counts.perfect(),
                broken_models=int(np.isinf(scores).sum()),
                repeated_models=repeated,
                shares_randomness=repeated > len(scores) / 2,
                forfeited_models=2 * wagers.forfeited,
                growth=wagers.bound.growth,
                looks=[],
                poison=self.candidates[choice.candidate].about,
            ),
            scrutiny=power.scrutinise(
                wagers,
                threat,
                stop,
                Signal.between(with_, without),
                ideal,
                functools.partial(_simulate, rounds=len(scores)),
                functools.partial(self._control, choice, min(max(len(scores) // 8, 4), 12)),
            ),
            curve_based={} if repeated else self._curve_based(choice, with_, without, stop),
            scores_with=with_.tolist(),
            scores_without=without.tolist(),
            accuracy=accuracy / len(scores),
        )

    def _control(self, choice: Choice, trials: int, config: DPConfig, stop: Stop) -> Signal | None:
        requests = [
            request._replace(arm=dataclasses.replace(request.arm, config=config))
            for request in self._requests("control", choice.candidate, choice.size, trials)
        ]
        rounds = self.runner.rounds(requests, stop)
        scores = [choice.scorer(np.array([t.numbers[:-1] for t in pair])) for pair, _ in rounds]
        return Signal.between(*np.transpose(scores)) if len(scores) > 1 else None

    def _curve_based(
        self, choice: Choice, with_: np.ndarray, without: np.ndarray, stop: Stop
    ) -> dict[str, float]:
        config, settings, count = self.threat.config, self.settings, len(with_)
        # These limits are for a count that was fixed. One that the hits chose pays for all counts.
        alpha = settings.alpha / (count * (count + 1) if stop.reason == REFUTED else 1)
        rates = lower.count_hits(with_, without, choice.curve_threshold, alpha).rates()
        noise, epsilon = curves.noise_at_most(config, settings.neighbours, choice.size, rates), 0.0
        if math.isfinite(noise):
            run = dataclasses.replace(config, noise_multiplier=noise)
            epsilon = accounting.epsilon_upper_bound(run, settings.delta, settings.neighbours)
        return {"epsilon_claimed_curve": epsilon, "noise_multiplier_at_most": noise}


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
