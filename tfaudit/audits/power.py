"""What an audit would have caught, from the signal that it really had.

The *signal* is how many deviations lie between the scores with a poison and those without. Part
of their variance is the trainer's noise, and shrinks with it. The rest, from other poisons, the
batches and the start, does not.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tfaudit.audits.results import Scrutiny
from tfaudit.audits.threat_model import ThreatModel
from tfaudit.audits.verdicts import MISSING, UNMOVED
from tfaudit.audits.wagers import Wagers
from tfaudit.bounds.betting import Tally
from tfaudit.errors import TrainerError
from tfaudit.mechanism.config import DPConfig
from tfaudit.trials.stopping import INTERRUPTED, Stop

CONTROL_NOISE = 0.1
_NOISE_SHARES = np.arange(19, -1, -1) / 20
_CLEAR_GAIN = 1.4
_LEAST_REST, _DOUBTFUL_REST = 0.05, 0.3


@dataclasses.dataclass(frozen=True)
class Signal:
    """As measured, with its standard error."""

    size: float
    error: float

    @classmethod
    def between(cls, scores_with: ArrayLike, scores_without: ArrayLike) -> "Signal":
        sides = [side[np.isfinite(side)] for side in map(np.asarray, (scores_with, scores_without))]
        if min(counts := list(map(len, sides))) < 2:
            return cls(0.0, math.inf)
        spread = math.sqrt(sum(side.var(ddof=1) for side in sides) / 2)
        size = float(np.clip((sides[0].mean() - sides[1].mean()) / (spread or 1e-300), -99, 99))
        return cls(size, math.sqrt(1 / counts[0] + 1 / counts[1] + size**2 / 2 / sum(counts)))

    @property
    def surely(self) -> float:
        return max(self.size - self.error, 0) if self.size > 2 * self.error else 0.0


Control = Callable[[DPConfig, Stop], Signal | None]


def signal_with(share: float, signal: float, rest: float) -> float:
    """With this share of the noise, if `rest` is the share of the variance that is not noise."""
    return signal / math.sqrt(rest + (1 - rest) * share**2)


def rest_beside(signal: float, ideal: float) -> float:
    """At most: all that the signal lacks of the ideal one."""
    return max(1 - (signal / ideal) ** 2, _LEAST_REST)


def scrutinise(
    wagers: Wagers,
    threat: ThreatModel,
    stop: Stop,
    signal: Signal,
    ideal: float,
    simulate: Callable[[float], Tally],
    control: Control,
    blur: float = 0.0,
) -> Scrutiny:
    """What the bets found, and what they would have.

    Args:
        ideal: the signal if nothing but the stated noise hid the poison.
        simulate: from a signal to a sample of rounds.
        control: trains a few models with another config, and measures their signal.
        blur: what is known to hide the poison besides the noise, as a share of the noise.
    """
    curve_p, sampler_p = (w.p_value if w else None for w in (wagers.curve, wagers.sampler))
    found = Scrutiny(wagers.claim.p_value, curve_p, sampler_p, signal.size, stopped=stop.reason)
    accused = wagers.bound.epsilon > threat.claim or found.mechanism_p <= threat.settings.alpha
    if accused or math.isinf(threat.claim):
        return found

    def caught(expected: Callable[[float], float]) -> float | None:
        signals = ((share, expected(share)) for share in _NOISE_SHARES.tolist())
        return next((s for s, size in signals if size and wagers.would_catch(simulate(size))), None)

    if not wagers.curve:  # The trainer may be any mechanism, but DP-SGD without noise is one.
        share = caught(lambda share: signal_with(share, signal.surely, _LEAST_REST))
        in_reach = not blur or wagers.would_catch(simulate(min(ideal / blur, 20)))
        return dataclasses.replace(found, noise_caught=share if in_reach else None)

    rest, trainer = rest_beside(signal.surely, ideal), threat.settings.trainer
    share = caught(lambda share: signal_with(share, signal.surely, rest))
    # That takes the stated noise to be there, which only the engine's is sure to be. And a signal
    # far from the ideal may be hidden by the rest, or only faint. Controls tell.
    if not trainer and rest <= _DOUBTFUL_REST and share is not None:
        return dataclasses.replace(found, noise_caught=share)
    if (controls := _control_signal(threat, stop, control)) is None:
        knows_start = threat.setup.build_model and threat.plain_start.known
        share = share if knows_start or not trainer else None
        return dataclasses.replace(found, noise_caught=share, stopped=stop.reason, controls=MISSING)
    shares = [
        caught(lambda s: _between(s, signal.surely, controls.surely)),
        None if trainer else share,
    ]
    flat = signal.surely and controls.size + controls.error < _CLEAR_GAIN * signal.size
    return dataclasses.replace(
        found,
        noise_caught=max((each for each in shares if each is not None), default=None),
        stopped=stop.reason,
        controls=UNMOVED if trainer and flat else "",
    )


def _between(share: float, signal: float, control_signal: float) -> float:
    """The signal with this share of the noise: 1/signal² is linear in the noise's variance."""
    if control_signal <= signal:
        return 0.0
    along = max(share**2 - CONTROL_NOISE**2, 0) / (1 - CONTROL_NOISE**2)
    return float(((1 - along) / control_signal**2 + along / max(signal, 1e-3) ** 2) ** -0.5)


def _control_signal(threat: ThreatModel, main: Stop, control: Control) -> Signal | None:
    if main.reason == INTERRUPTED:
        return None
    noise, stop = threat.config.noise_multiplier * CONTROL_NOISE, Stop(threat.deadline)
    try:
        with stop.on_interrupt(lambda: True):
            return control(dataclasses.replace(threat.config, noise_multiplier=noise), stop)
    except TrainerError as error:  # Its own accountant may refuse so little noise.
        threat.runner.progress.say(
            f"A control model with noise {noise:.3g} failed, so the report may understate what "
            f"this audit would have caught. {error}"
        )
        return None
    finally:
        main.reason = stop.reason or main.reason
        threat.runner.retire_workers()
