"""All the bets of one audit, and how α is shared among them."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfaudit.audits.threat_model import ThreatModel
from tfaudit.bounds import betting, curves
from tfaudit.bounds.betting import Bet, Game, RisingBound, Tally
from tfaudit.mechanism import accounting, groups
from tfaudit.mechanism.config import DPConfig
from tfaudit.trials.stopping import REFUTED, Stop

CURVE_SHARE, SAMPLER_SHARE = 0.2, 0.1
_TOLERANCE = 0.99  # People round their noise. A trainer is held to this much of it.
_MODELS_FOR_A_VIOLATION = 20  # That is the plainer verdict, so a refuted mechanism waits this long.
_CROWD = Game(1, 1, 1, np.ones(1), np.array([0.15, 0.4, 0.7]))


class Strategy(NamedTuple):
    """What a design bets on.

    Attributes:
        on_epsilon: each rule's share of the capital against ε, and `on_curve` against the curve.
            It is split evenly among the stakes, unless there is a column for each.
        false_alarms: from the claimed curve to the rate at which each rule will raise them.
        best: the best that a round can go.
        crowd: how many join a crowd, and its size, if there is one.
    """

    game: Game
    on_epsilon: np.ndarray
    on_curve: np.ndarray
    false_alarms: Callable[[Callable[[np.ndarray], np.ndarray]], np.ndarray]
    best: Tally
    crowd: tuple[int, int] | None = None


class Wager(NamedTuple):
    """A bet whose success refutes something, and its share of α."""

    bet: Bet
    share: float

    @property
    def p_value(self) -> float:
        return min(self.bet.p_value / self.share, 1)

    def would_win(self, sample: Tally, rounds: int, forfeited: int, alpha: float) -> bool:
        """Whether so many rounds like these would, 9 times in 10, by one rule and stake alone."""
        factors = self.bet.game.log_factors(sample, self.bet.terms)
        gains = rounds * factors.mean(0) - 1.28 * math.sqrt(rounds) * factors.std(0)
        gains += forfeited * np.log1p(-self.bet.game.stakes) + self.bet.log_shares
        return bool(gains.max() >= -math.log(alpha * self.share))


class Wagers:
    """Against the claimed ε; and, unless that is all that is claimed, against the accountant's
    whole curve and the sampler. `config` is the training that the trainer is held to."""

    def __init__(
        self, strategy: Strategy, threat: ThreatModel, config: DPConfig, stop: Stop
    ) -> None:
        self.strategy, self._threat, self._stop = strategy, threat, stop
        self.curve: Wager | None = None
        self.sampler: Wager | None = None
        game, settings = strategy.game, threat.settings
        config = dataclasses.replace(config, noise_multiplier=config.noise_multiplier * _TOLERANCE)
        if settings.claims_mechanism and config.noise_multiplier >= accounting.NOISE_RANGE[0]:
            self.curve = Wager(self._curve_bet(config), CURVE_SHARE)
            if strategy.crowd:
                edge = groups.crowd_advantage(accounting.spend_of(config), *strategy.crowd)
                bet = Bet(_CROWD, _CROWD.under_line(1, edge), np.ones((1, len(_CROWD.stakes))))
                self.sampler = Wager(bet, SAMPLER_SHARE)
        share = 1 - sum(wager.share for wager in (self.curve, self.sampler) if wager)
        self.alpha, self._shares = settings.alpha * share, self._over_stakes(strategy.on_epsilon)
        self.bound = RisingBound(game, self._shares, self.alpha, settings.delta)
        terms = game.under(min(threat.claim, 600), settings.delta)
        self.claim = Wager(Bet(game, terms, self._shares), share)
        self.rounds = self.forfeited = 0
        self._could_win = self._crowd_guesses = 0

    def _over_stakes(self, shares: np.ndarray) -> np.ndarray:
        return shares.reshape(len(shares), -1) * np.ones(len(self.strategy.game.stakes))

    def _curve_bet(self, config: DPConfig) -> Bet:
        """The curve is concave, so it lies under its tangents. Each rule takes its own."""
        game = self.strategy.game

        def allowed(rates: np.ndarray) -> np.ndarray:
            return curves.allowed_hit_rate(
                config, self._threat.settings.neighbours, game.size, rates
            )

        rates = self.strategy.false_alarms(allowed)
        here, further = allowed(rates), allowed(rates * 1.001)
        slopes = np.maximum((further - here) / (rates * 0.001), 1e-6)
        terms = game.under_line(slopes, further - slopes * rates)
        return Bet(game, terms, self._over_stakes(self.strategy.on_curve))

    def add(self, tally: Tally, crowd_right: bool | None = None, forfeited: bool = False) -> None:
        """One round. `crowd_right` is None if no guess was made. It may end the audit."""
        if forfeited:
            tally, crowd_right = self.strategy.game.forfeit(), False
        self.rounds += 1
        self.forfeited += forfeited
        self._could_win += not (forfeited or tally.repeated)
        self._crowd_guesses += not (forfeited or crowd_right is None)
        self.bound.add(tally)
        for wager in filter(None, (self.claim, self.curve)):
            wager.bet.add(tally)
        if self.sampler:
            self.sampler.bet.add(
                Tally(*np.array([[[crowd_right is True]], [[crowd_right is False]]], float))
            )
        self._threat.runner.progress.proven(self.bound.epsilon)
        if self.are_won and self._threat.settings.stop_early:
            self._stop.reason = REFUTED

    @property
    def are_won(self) -> bool:
        """At the level that the audit has within its sweep."""
        alpha = self._threat.settings.alpha / self._threat.audits
        if self.bound.epsilon > self._threat.claim and self.claim.p_value <= alpha:
            return True
        refuted = any(w.p_value <= alpha for w in (self.curve, self.sampler) if w)
        return refuted and self.rounds >= _MODELS_FOR_A_VIOLATION

    @property
    def ceiling(self) -> float:
        game, delta = self.strategy.game, self._threat.settings.delta
        found = betting.ceiling(
            game, self._shares, self.strategy.best, self.rounds, self.alpha, delta
        )
        return max(found, self.bound.epsilon)

    def would_catch(self, sample: Tally) -> bool:
        """Whether this audit would refute a trainer whose rounds go like these."""
        alpha = self._threat.settings.alpha
        wagers = filter(None, (self.claim, self.curve))
        return any(w.would_win(sample, self._could_win, self.forfeited, alpha) for w in wagers)

    def would_catch_sampler(self, hit_rate: float) -> bool:
        """The same for one whose crowd gives its coin away this often."""
        right = (np.linspace(0, 1, 400) < hit_rate)[:, None]
        sample, alpha = Tally(right * 1.0, ~right * 1.0), self._threat.settings.alpha
        return bool(
            self.sampler
            and self.sampler.would_win(sample, self._crowd_guesses, self.forfeited, alpha)
        )
