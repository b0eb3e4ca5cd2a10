"""The pool audit: fresh coins for each model, and a bet on each model's guesses."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
from scipy import special

from tfaudit.attacks.lottery import Draw, Lottery
from tfaudit.audits import power, readings, repeats
from tfaudit.audits.crowd import CrowdGuesser
from tfaudit.audits.evidence import PoolGuesses
from tfaudit.audits.readings import Readings
from tfaudit.audits.results import AuditResult, Scrutiny
from tfaudit.audits.scoring import Ladder, Scorer
from tfaudit.audits.settings import MAX_TRIALS
from tfaudit.audits.threat_model import ThreatModel
from tfaudit.audits.wagers import Strategy, Wagers
from tfaudit.bounds.betting import Game, Tally
from tfaudit.mechanism.config import DPConfig
from tfaudit.trials.jobs import Query, StepQuery
from tfaudit.trials.pools.placement import seconds_per_trial
from tfaudit.trials.runner import OutOfTimeError, Request
from tfaudit.trials.stopping import REFUTED, Stop

_DEFAULT_TRIALS = 250, 800
_CHEAP_SECONDS = 60  # Of one core.
_MEMBERS_IN_ALL, _MEMBERS_IN_CONTROLS = 40_000, 800
_STAKES = np.array([0.1, 0.3, 0.6, 0.95])


def audit_pool(lottery: Lottery, threat: ThreatModel) -> AuditResult:
    """First trains a few models without canaries."""
    runner, settings = threat.runner, threat.settings
    trials = settings.trials or (
        MAX_TRIALS if settings.time_budget else _usual_trials(lottery, threat)
    )
    trials = max(trials, runner.store.trial_count("pool"))  # To ask for fewer undoes no evidence.
    # Of a trainer's, some worker must train two, to show whether they share their randomness.
    clean = 2 * min(runner.workers, 4) + 1 if settings.trainer else 2
    runner.progress.expect(0 if trials == MAX_TRIALS else clean + trials)
    arm = threat.arm("clean", threat.plain_start, threat.no_change, _query(lottery))
    request = Request(arm, clean, lambda seen: np.append(seen.logits, seen.accuracy))
    try:
        distinct = clean
        if settings.trainer:
            distinct = repeats.distinct_models(runner, request, threat.deadline)
        [rows] = runner.observe([request], threat.deadline)
    except OutOfTimeError:
        raise threat.out_of_time() from None
    lottery = lottery.without_easy(rows[:2, :-1].mean(0).reshape(-1, lottery.classes))
    count = "As many models as fit" if trials == MAX_TRIALS else f"Up to {trials:,} models"
    runner.progress.say(
        f"{count} will each get about {lottery.members:,} of {len(lottery.candidates):,} canaries."
    )
    # Trials that share their randomness are worth one. With none at all, a trainer is fair game.
    trials = 1 if 1 < distinct < clean else trials
    return PoolAudit(lottery, threat).run(trials, float(rows[:, -1].mean()), distinct < clean)


def _usual_trials(lottery: Lottery, threat: ThreatModel) -> int:
    """More where a model has few members, or where the engine is sure to be quick."""
    trials = _MEMBERS_IN_ALL / lottery.members
    if not threat.settings.trainer:
        trials = max(trials, _CHEAP_SECONDS / seconds_per_trial(threat.setup, threat.config))
    return int(np.clip(round(trials / 50) * 50, *_DEFAULT_TRIALS))


def _query(lottery: Lottery) -> Query:
    return Query(lottery.inputs[:8], candidates=True)


class PoolAudit:
    """The counted models of one lottery."""

    def __init__(self, lottery: Lottery, threat: ThreatModel) -> None:
        self._lottery, self._threat, self._runner = lottery, threat, threat.runner
        self._others = len(lottery.candidates) - lottery.members
        self._ladder = Ladder.up_to(len(lottery.candidates) // 2)
        self._stop, self._crowd = Stop(threat.deadline_for_trials), CrowdGuesser()
        self._wagers = Wagers(self._strategy(), threat, self._held_config(), self._stop)

    def run(self, trials: int, clean_accuracy: float, shares_randomness: bool) -> AuditResult:
        read = self._play(trials)
        bound, ceiling, lottery = self._wagers.bound, self._wagers.ceiling, self._lottery
        right, wrong = (int(side[:, bound.best_rule].sum()) for side in (read.right, read.wrong))
        scores_with, scores_without = read.samples
        return AuditResult(
            epsilon_lower=bound.epsilon,
            epsilon_upper=self._threat.epsilon_upper,
            epsilon_ceiling=ceiling,
            claimed_epsilon=self._threat.claim,
            evidence=PoolGuesses(
                models=self._wagers.rounds,
                candidates=len(lottery.candidates),
                members=lottery.members,
                poison_size=lottery.copies,
                records_displaced=lottery.records,
                guesses=right + wrong,
                correct=right,
                trade_off=sorted(read.rates(lottery).tolist(), reverse=True),
                growth=bound.growth,
                clean_accuracy=clean_accuracy,
                at_ceiling=bound.epsilon >= ceiling > 0,
                broken_models=int(np.isnan(read.members).sum()),
                forfeited_models=self._wagers.forfeited,
                shares_randomness=shares_randomness,
            ),
            scrutiny=self._scrutiny(read),
            curve_based={},
            scores_with=scores_with,
            scores_without=scores_without,
            accuracy=float(read.accuracy.mean()),
        )

    def _play(self, trials: int) -> Readings:
        """Bets on each model in turn. Returns those that count."""
        rows: list[np.ndarray] = []
        request = self._request("pool", self._threat.config, trials)
        with self._stop.on_interrupt(lambda: bool(rows)):
            for (trial,), lost in self._runner.rounds([request], self._stop):
                if self._stop.reason != REFUTED:
                    rows.append(trial.numbers)
                    read = Readings.of(trial.numbers[None])
                    guessed = self._crowd.guess(read.margin[0], int(read.side[0]))
                    self._wagers.add(read.tally, guessed, lost)
        if not rows:
            raise self._threat.out_of_time()
        return Readings.of(np.array(rows))

    def _request(self, name: str, config: DPConfig, trials: int) -> Request:
        threat, lottery, store = self._threat, self._lottery, self._runner.store
        query = _query(lottery)._replace(steps=StepQuery(lottery.rivals, lottery.copies))
        arm = threat.arm(name, threat.plain_start, lottery.background(), query)
        scorer = Scorer(lottery, self._ladder, store.learned(name))
        numbers = itertools.count(store.trial_count(name))

        @functools.lru_cache(maxsize=1024)
        def draw(trial: int) -> Draw:
            return lottery.draw(self._runner.rng(name, trial))

        return Request(
            dataclasses.replace(arm, config=config),
            trials,
            lambda seen: readings.read(lottery, self._ladder, scorer, seen, draw(next(numbers))),
            lambda trial: draw(trial).deal,
            lambda: scorer.learned,
        )

    def _strategy(self) -> Strategy:
        lottery, caps, usual = self._lottery, self._ladder.caps, self._ladder.usual
        game = Game(lottery.members / self._others, lottery.members, lottery.copies, caps, _STAKES)

        def false_alarms(allowed: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            rates = np.geomspace(1e-9, 0.99, 200)
            made = self._others * rates + lottery.members * allowed(rates)
            return np.exp(np.interp(np.log(usual), np.log(made), np.log(rates)))

        # A correct trainer's ε shows in the rare scores that stand out, at a modest stake. A gross
        # leak shows in any model's best few, at a high one. Too little noise shows in the bulk.
        takes_best = (self._ladder.guesses > caps)[:, None]
        on_epsilon = np.where(takes_best, [0.05, 0.1, 0.3, 1], [0.2, 2, 2, 0.5])
        on_epsilon *= (
            np.exp(-(np.log2(usual[:, None] / np.where(takes_best, 3, 1)) ** 2) / 4) + 0.02
        )
        on_curve = np.exp(-(np.log2(usual / usual.max() * 8) ** 2) / 8) + 0.01
        best = Tally(np.minimum(caps, len(lottery.slots))[None], np.zeros((1, len(caps))))
        crowd = lottery.crowd and (lottery.crowd.joining, lottery.crowd.size)
        return Strategy(game, on_epsilon, on_curve, false_alarms, best, crowd)

    def _held_config(self) -> DPConfig:
        """A trainer may drop the blanks, and one that takes arrays gets none. If it then samples
        its fewer records more often, that is our doing, and shows as so much less noise."""
        config, lottery = self._threat.config, self._lottery
        if not self._threat.settings.trainer:
            return config
        kept = 1 - (len(lottery.slots) - lottery.members) * lottery.copies / config.size
        return dataclasses.replace(config, noise_multiplier=config.noise_multiplier * kept)

    def _scrutiny(self, read: Readings) -> Scrutiny:
        lottery, config, wagers = self._lottery, self._threat.config, self._wagers
        signal, ideal = read.signal(lottery), lottery.gain * config.ideal_signal
        found = power.scrutinise(
            wagers,
            self._threat,
            self._stop,
            signal,
            ideal,
            self._simulate,
            self._control,
            lottery.blur,
        )
        # A wider clip shows only if the canaries' gradients reach well beyond it.
        if (found.noise_caught or 0) * lottery.gradient_norm >= 1.5 * config.l2_norm_clip:
            found = dataclasses.replace(found, wide_clip_caught=True)
        if not (wagers.sampler and lottery.crowd):
            return found
        hit_rate = self._crowd.hit_rate_if_shuffled(lottery.crowd, config)
        return dataclasses.replace(found, shuffling_caught=wagers.would_catch_sampler(hit_rate))

    def _simulate(self, signal: float) -> Tally:
        """Rounds in which the scores are normal, and the members' are higher by this much."""
        ladder, cuts, rng = self._ladder, np.linspace(signal + 7, -3, 600), np.random.default_rng(0)
        joined = self._lottery.members * special.ndtr(signal - cuts)
        above = joined + self._others * special.ndtr(-cuts)
        made = np.minimum(rng.poisson(ladder.guesses, (2000, len(ladder.caps))), ladder.caps)
        right = rng.binomial(made, np.interp(ladder.usual, above, joined / above))
        return Tally(right, made - right)

    def _control(self, config: DPConfig, stop: Stop) -> power.Signal | None:
        wanted = math.ceil(_MEMBERS_IN_CONTROLS / self._lottery.members)
        trials = 2 + max(min(wanted, self._wagers.rounds // 8), 3)  # Two only teach the scorer.
        self._runner.progress.expect(self._runner.models_used + trials)
        rounds = self._runner.rounds([self._request("control", config, trials)], stop)
        rows = [trial.numbers for (trial,), _ in rounds][2:]
        return Readings.of(np.array(rows)).signal(self._lottery) if rows else None
