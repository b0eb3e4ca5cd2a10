"""The pool audit: fresh coins for each model, and a bet on each model's guesses."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from tfaudit.attacks.lottery import Draw, Lottery
from tfaudit.audits import power, repeats
from tfaudit.audits.evidence import PoolGuesses
from tfaudit.audits.power import Signal
from tfaudit.audits.results import AuditResult
from tfaudit.audits.scoring import Ladder, Scorer
from tfaudit.audits.settings import MAX_TRIALS
from tfaudit.audits.threat_model import ThreatModel
from tfaudit.audits.wagers import Strategy, Wagers
from tfaudit.bounds.betting import Game, Tally
from tfaudit.mechanism.config import DPConfig
from tfaudit.trials.jobs import Observation, Query
from tfaudit.trials.runner import OutOfTimeError, Request
from tfaudit.trials.stopping import REFUTED, Stop

TRIALS = (250, 1000)  # By default. Few members in a model call for more models.
_MEMBERS_IN_ALL = 60_000
_STAKES = np.array([0.1, 0.25, 0.5, 0.9])
_SCORES_KEPT, _MOST_SCORES = 8, 10_000


class Reading(NamedTuple):
    """What is kept of one model. The margin is that of the crowd's first label over its second."""

    accuracy: float
    members: float  # NaN if the model ended in NaN.
    margin: float
    side: float
    scores_with: np.ndarray
    scores_without: np.ndarray
    right: np.ndarray
    wrong: np.ndarray

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Reading":
        """From one row of numbers, or from columns for many models."""
        head, with_, without, guesses = np.split(numbers, 4 + _SCORES_KEPT * np.arange(3))
        return cls(*head, with_, without, *np.split(guesses, 2))


def default_trials(lottery: Lottery) -> int:
    return int(np.clip(round(_MEMBERS_IN_ALL / lottery.members, -2), *TRIALS))


def _query(lottery: Lottery) -> Query:
    return Query(lottery.inputs[:8], candidates=True)


def audit_pool(lottery: Lottery, threat: ThreatModel) -> AuditResult:
    """First trains a few models without canaries."""
    runner, settings = threat.runner, threat.settings
    trials = settings.trials or (MAX_TRIALS if settings.time_budget else default_trials(lottery))
    clean = 2 * min(runner.workers, 4) + 1 if settings.trainer else 2
    runner.progress.expect(clean + (0 if trials == MAX_TRIALS else trials))
    arm = threat.arm("clean", threat.plain_start, threat.no_change, _query(lottery))
    request = Request(arm, clean, lambda seen: np.append(seen.logits, seen.accuracy))
    try:
        shared = settings.trainer and repeats.share_randomness(runner, request, threat.deadline)
        [rows] = runner.observe([request], threat.deadline)
    except OutOfTimeError:
        raise threat.out_of_time() from None
    lottery = lottery.without_easy(rows[:2, :-1].mean(0).reshape(-1, lottery.classes))
    count = "As many models as fit" if trials == MAX_TRIALS else f"Up to {trials:,} models"
    runner.progress.say(
        f"{count} will each get about {lottery.members:,} of {len(lottery.candidates):,} canaries."
    )
    return PoolAudit(lottery, threat).run(trials, float(rows[:, -1].mean()), bool(shared))


class PoolAudit:
    """The counted models of one lottery."""

    def __init__(self, lottery: Lottery, threat: ThreatModel) -> None:
        self._lottery, self._threat, self._runner = lottery, threat, threat.runner
        self._candidates = len(lottery.candidates)
        self._ladder = Ladder.up_to(self._candidates // 2)

    def run(self, trials: int, clean_accuracy: float, shares_randomness: bool) -> AuditResult:
        threat, stop = self._threat, Stop(self._threat.deadline_for_trials)
        wagers = Wagers(self._strategy(), threat, self._held_config(), stop)
        rows, crowd, forfeited = [], _CrowdGuesser(), 0
        # Trials that share their randomness are worth one, so then there is nothing to bet on.
        request = self._request("pool", threat.config, 1 if shares_randomness else trials)
        with stop.on_interrupt(lambda: bool(rows)):
            for (trial,), lost in self._runner.rounds([request], stop):
                if stop.reason != REFUTED:
                    rows.append(trial.numbers)
                    read, forfeited = Reading.of(trial.numbers), forfeited + lost
                    wagers.add(Tally(read.right[None], read.wrong[None]), crowd.guess(read), lost)
        if not rows:
            raise threat.out_of_time()
        read = Reading.of(np.transpose(rows))
        scrutiny = power.scrutinise(
            wagers,
            threat,
            stop,
            self._signal(read),
            self._lottery.gain * threat.config.ideal_signal,
            self._simulate,
            functools.partial(self._control, counted=len(rows)),
        )
        if wagers.sampler:
            caught = wagers.would_catch_sampler(self._hit_rate_if_shuffled(crowd))
            scrutiny = dataclasses.replace(scrutiny, shuffling_caught=caught)
        best, ceiling = wagers.bound.best_rule, wagers.ceiling
        with_, without = (
            s.T[np.isfinite(s.T)][:_MOST_SCORES] for s in (read.scores_with, read.scores_without)
        )
        return AuditResult(
            epsilon_lower=wagers.bound.epsilon,
            epsilon_upper=threat.epsilon_upper,
            epsilon_ceiling=ceiling,
            claimed_epsilon=threat.claim,
            evidence=PoolGuesses(
                models=len(rows),
                candidates=self._candidates,
                members=self._lottery.members,
                poison_size=self._lottery.copies,
                records_displaced=self._lottery.records,
                guesses=int(read.right[best].sum() + read.wrong[best].sum()),
                correct=int(read.right[best].sum()),
                trade_off=np.transpose(self._rates(read)).tolist(),
                growth=wagers.bound.growth,
                clean_accuracy=clean_accuracy,
                at_ceiling=wagers.bound.epsilon >= ceiling > 0,
                broken_models=int(np.isnan(read.members).sum()),
                forfeited_models=forfeited,
                shares_randomness=shares_randomness,
            ),
            scrutiny=scrutiny,
            curve_based={},
            scores_with=with_.round(3).tolist(),
            scores_without=without.round(3).tolist(),
            accuracy=float(read.accuracy.mean()),
        )

    def _strategy(self) -> Strategy:
        lottery, (guesses, caps) = self._lottery, self._ladder
        others = self._candidates - lottery.members
        game = Game(lottery.members / others, lottery.members, lottery.copies, caps, _STAKES)

        def false_alarms(allowed: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            rates = np.geomspace(1e-9, 0.99, 200)
            made = others * rates + lottery.members * allowed(rates)
            return np.exp(np.interp(np.log(guesses), np.log(made), np.log(rates)))

        # ε shows in a model's few best scores. Too little noise shows soonest in the bulk.
        on_epsilon = np.exp(-(np.log2(guesses / 3) ** 2) / 10) + 0.02
        on_curve = np.sqrt(guesses / guesses[0]) + 0.01
        best = Tally(np.minimum(caps, len(lottery.slots))[None], np.zeros((1, len(caps))))
        crowd = lottery.crowd and (lottery.crowd.joining, lottery.crowd.size)
        return Strategy(game, on_epsilon, on_curve, false_alarms, best, crowd)

    def _held_config(self) -> DPConfig:
        """A trainer that takes arrays gets no blanks. If it then samples each of its fewer records
        more often, that is our doing."""
        config, lottery = self._threat.config, self._lottery
        if self._threat.setup.build_model or not self._threat.settings.neighbours.blanks:
            return config
        fewest = max(math.floor(lottery.members - 3 * math.sqrt(lottery.members)), 0)
        kept = 1 - (len(lottery.slots) - fewest) * lottery.copies / config.size
        return dataclasses.replace(config, noise_multiplier=config.noise_multiplier * kept)

    def _request(self, name: str, config: DPConfig, trials: int) -> Request:
        threat, lottery, store = self._threat, self._lottery, self._runner.store
        arm = threat.arm(name, threat.plain_start, lottery.background(), _query(lottery))
        scorer = Scorer(lottery, self._ladder, store.learned(name))
        numbers = iter(range(len(store.trials(name, MAX_TRIALS)), MAX_TRIALS))

        @functools.lru_cache(maxsize=1024)
        def draw(trial: int) -> Draw:
            return lottery.draw(self._runner.rng(name, trial))

        return Request(
            dataclasses.replace(arm, config=config),
            trials,
            lambda seen: np.hstack(self._read(scorer, seen, draw(next(numbers)))),
            lambda trial: draw(trial).deal,
            lambda: scorer.learned,
        )

    def _read(self, scorer: Scorer, seen: Observation, draw: Draw) -> Reading:
        margin, kept = np.nan, np.full((2, _SCORES_KEPT), np.nan)
        if not (found := scorer(seen, draw.members)):
            return Reading(
                seen.accuracy, np.nan, margin, draw.side, *kept, *0 * np.array(self._ladder)
            )
        if crowd := self._lottery.crowd:
            start = 0 if seen.start_logits is None else seen.start_logits[-1]
            margin = np.subtract(*(seen.logits[-1] - start)[list(crowd.labels)])
        (tally, scores), others = found, np.ones(self._candidates, bool)
        others[draw.members] = False
        for row, side in zip(kept, (scores[draw.members], scores[others]), strict=True):
            row[: len(side)] = side[:: max(len(side) // _SCORES_KEPT, 1)][:_SCORES_KEPT]
        members = len(draw.members)
        return Reading(
            seen.accuracy, members, margin, draw.side, *kept, tally.right[0], tally.wrong[0]
        )

    def _rates(self, read: Reading) -> tuple[np.ndarray, np.ndarray]:
        """Of false alarms and of hits, for each rule."""
        members = np.where(np.isnan(read.members), self._lottery.members, read.members).sum()
        others = self._candidates * len(read.members) - members
        return read.wrong.sum(1) / others, read.right.sum(1) / max(members, 1)

    def _signal(self, read: Reading) -> Signal:
        """From the rule whose hit rate measures it best."""
        members = max(np.nansum(read.members), 1)
        least = 0.5 / members
        alarms, hits = (
            np.clip(rates, least * scale, 1 - least)
            for rates, scale in zip(
                self._rates(read), (members / self._candidates / len(read.members), 1), strict=True
            )
        )
        cuts = special.ndtri([alarms, hits])
        counts = np.array([[self._candidates * len(read.members) - members], [members]])
        variances = special.ndtr(cuts) * special.ndtr(-cuts) * 2 * np.pi * np.exp(cuts**2) / counts
        errors = np.sqrt(variances.sum(0))
        best = errors.argmin()
        return Signal(float(cuts[1, best] - cuts[0, best]), float(errors[best]))

    def _simulate(self, signal: float) -> Tally:
        """Rounds in which the scores are normal, and the members' are higher by this much."""
        (guesses, caps), members = self._ladder, self._lottery.members
        cuts, rng = np.linspace(signal + 7, -3, 600), np.random.default_rng(0)
        joined = members * special.ndtr(signal - cuts)
        above = joined + (self._candidates - members) * special.ndtr(-cuts)
        made = np.minimum(rng.poisson(guesses, (2000, len(caps))), caps)
        right = rng.binomial(made, np.interp(guesses, above, joined / above))
        return Tally(right, made - right)

    def _control(self, config: DPConfig, counted: int) -> Signal:
        trials = min(max(math.ceil(800 / self._lottery.members), 3), max(counted // 8, 3)) + 2
        self._runner.progress.expect(self._runner.models_used + trials)
        [rows] = self._runner.observe(
            [self._request("control", config, trials)], self._threat.deadline
        )
        return self._signal(Reading.of(rows[2:].T))  # The first two only teach the scorer.

    def _hit_rate_if_shuffled(self, crowd: "_CrowdGuesser") -> float:
        """Shuffling takes away the variance of the crowd's sampling, and no other."""
        config, layout = self._threat.config, self._lottery.crowd
        assert layout is not None
        sampling = len(layout.slots) * config.sampling_rate * (1 - config.sampling_rate)
        share = config.noise_multiplier / math.sqrt(config.noise_multiplier**2 + sampling)
        ideal, signal = 2 * layout.joining * config.ideal_signal * share, crowd.signal.surely
        return float(
            special.ndtr(power.signal_with(share, signal, power.rest_beside(signal, ideal)) / 2)
        )


class _CrowdGuesser:
    """Guesses which label the crowd's coin chose, by the margins of earlier models."""

    def __init__(self) -> None:
        self._margins: tuple[list[float], list[float]] = [], []
        self._sums = np.zeros(2)

    def guess(self, read: Reading) -> bool | None:
        """Whether it was right. None if it made no guess."""
        if not np.isfinite(read.margin):
            return None
        side, counts = int(read.side), list(map(len, self._margins))
        right = bool(read.margin < np.mean(self._sums / counts)) == side if all(counts) else None
        self._margins[side].append(read.margin)
        self._sums[side] += read.margin
        return right

    @property
    def signal(self) -> Signal:
        return Signal.between(*self._margins)
