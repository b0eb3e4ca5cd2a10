"""How many trials a paired audit runs, and when it looks. Plans are kept, so they never change."""

import dataclasses
import time
from collections.abc import Callable

from tfaudit.audits.settings import DEFAULT_TRIALS, MAX_TRIALS, Settings
from tfaudit.bounds.looks import Look, plan_looks
from tfaudit.trials.runner import TrialRunner


@dataclasses.dataclass
class Planner:
    """Plans within the settings' trials, and before a `deadline` on the monotonic clock."""

    runner: TrialRunner
    settings: Settings
    deadline: float

    def calibration(self, time_some_trials: Callable[[], object]) -> tuple[Look, int]:
        """The look that choices aim at, and the trials for them."""
        settings = self.settings
        if not (plan := self.runner.store.note("calibration")):
            trials = settings.trials or DEFAULT_TRIALS
            if settings.time_budget is not None:
                time_some_trials()
                trials = self._affordable(share=0.7)
            usual = min(max(trials // 10, 40), 250) * (2 if len(settings.poison_size) == 1 else 1)
            plan = [trials, settings.calibration_trials or max(min(usual, trials), 4)]
            self.runner.store.set_note("calibration", plan)
        aim, calibration_trials = plan
        return Look(aim, settings.alpha), calibration_trials

    def _affordable(self, share: float) -> int:
        """Trials a side that fit in this share of the time left, at the pace so far."""
        pace = self.runner.store.note("seconds") / self.runner.store.trial_count()
        fitting = int(share * (self.deadline - time.monotonic()) / max(pace, 1e-9) / 2)
        return max(min(fitting, self.settings.trials or MAX_TRIALS), 1)

    def looks(self, taken: list[Look]) -> list[Look]:
        """The looks of this request for trials. Resuming it costs no α."""
        settings, timed = self.settings, self.settings.time_budget is not None
        asked = settings.trials if timed else settings.trials or DEFAULT_TRIALS
        request = repr((asked, settings.time_budget, settings.stop_early))
        # A plan of which no look was taken has spent nothing.
        kept = self.runner.store.note("plans", {}).items()
        plans = {key: plan for key, plan in kept if key == request or Look(*plan[0]) in taken}
        if request not in plans:
            trials = asked if asked and not timed else self._affordable(share=0.9)
            may_stop = timed or settings.stop_early
            plans[request] = plan_looks(
                trials, settings.alpha, may_stop=may_stop, earlier_requests=len(plans)
            )
        self.runner.store.set_note("plans", plans)
        plan = [Look(*look) for look in plans[request]]
        if request != next(iter(plans)):
            self.runner.progress.say(
                f"These trials were looked at before, so this look gets α = {plan[-1].alpha:.2g}."
            )
        return plan
