"""One model, its data and its workers. The audits of a sweep share them."""

import contextlib
import dataclasses
import functools
import json
import pathlib
import random
from typing import Any

from tfaudit import models
from tfaudit.attacks.canaries import GradientCanaries, OneRunAttack
from tfaudit.audits import compiled, reuse
from tfaudit.audits.preparation import prepare
from tfaudit.audits.results import AuditResult, unsupported_claim
from tfaudit.audits.settings import DEFAULT_TRIALS, Settings
from tfaudit.audits.threat_model import ThreatModel
from tfaudit.data.records import Records
from tfaudit.errors import SettingError
from tfaudit.mechanism import accounting
from tfaudit.mechanism.config import DPConfig
from tfaudit.trials import functions
from tfaudit.trials.digests import fingerprint, layers_digest, secret_of
from tfaudit.trials.pools import placement
from tfaudit.trials.pools.local import Pool
from tfaudit.trials.runner import Progress, TrialRunner
from tfaudit.trials.store import Store

# These may differ between runs in one folder. Data and trainers are compared by content.
_FREE = (
    *("trials", "time_budget", "stop_early", "claimed_epsilon", "output_dir", "include_records"),
    *("dataset", "trainer", "python", "workers", "trial_timeout", "ray_address", "reuse"),
)


class Session:
    """`settings` are those of the audit, or those that the audits of a sweep have in common."""

    def __init__(self, build_model: Any, records: Records, settings: Settings) -> None:
        self._records, self._build_model = records, build_model
        self._target, self._setup = prepare(build_model, records, settings)
        self._as_built = build_model and self._target.model.get_weights()
        self._pool: Pool | None = None
        self._report_folder = _path(settings)
        self._public = records.public
        self._secret = b"" if self._public else secret_of(records.x, records.y)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        if self._as_built:  # The builder may have handed out layers that its caller still uses.
            self._target.model.set_weights(self._as_built)

    def audit(
        self, config: DPConfig, attack: Any, settings: Settings, progress: Progress, began: float
    ) -> AuditResult:
        """`began` is when the time budget started, on the monotonic clock."""
        config = dataclasses.replace(config, records=len(self._records.x), seed=None)
        settings = self._checked(config, attack, settings)
        claim = self._claim(config, settings, progress)
        unused = self._compiled_with(config, settings)
        if unused:
            progress.say(compiled.sentence(unused, config.learning_rate))
        described = self._describe(config, attack, settings)
        store, recheck = reuse.resume(
            functools.partial(
                Store, _path(settings), self._identity(described, attack, settings), self._secret
            ),
            self._build_model,
            attack,
            settings,
            self._report_folder,
            progress,
        )
        with contextlib.closing(store):
            if self._pool is None:
                self._pool = self._open_pool(config, attack, settings)
            runner = TrialRunner(self._pool, store, settings.seed, progress, recheck)
            may_show = self._public or settings.include_records
            threat_model = ThreatModel(
                self._target, self._setup, runner, config, settings, may_show
            )
            if isinstance(attack, OneRunAttack):
                findings = threat_model.one_run(attack, claim)
            else:
                findings = threat_model.paired(attack, claim, began)
            if not may_show:
                described["classes"] = list(range(len(self._records.classes)))
            if self._build_model is None:
                described |= {"init": None, "init_scale": None}
            return dataclasses.replace(
                findings,
                holds_records=not self._public and (may_show or store.reveals_records()),
                models_trained=runner.models_used,
                models_reused=runner.models_reused,
                compiled_with=unused,
                training_seconds=store.note("seconds", 0.0),
                settings={**described, "device": store.note("device")},
            )

    def _claim(self, config: DPConfig, settings: Settings, progress: Progress) -> float:
        promised = accounting.epsilon_upper_bound(config, settings.delta, settings.neighbours)
        claim = promised if settings.claimed_epsilon is None else settings.claimed_epsilon
        if warning := unsupported_claim(claim, promised, config.noise_multiplier):
            progress.say(warning)
        return claim

    def _compiled_with(self, config: DPConfig, settings: Settings) -> dict[str, str]:
        whole = getattr(self._build_model, "func", None) is models.load_model
        file = reuse.model_file(self._build_model) if whole else None
        return compiled.not_used(self._compiled_model, file, config, bool(settings.trainer))

    @functools.cached_property
    def _compiled_model(self) -> Any:
        """The target's model has lost the wrapper of `make_private`, which is what is compiled."""
        model = self._target.model
        if model is None or model.compiled or reuse.is_built_in(self._build_model):
            return model
        before = random.getstate()  # Keras seeds its initializers from the caller's generator.
        try:
            return self._build_model()
        finally:
            random.setstate(before)

    def _checked(self, config: DPConfig, attack: Any, settings: Settings) -> Settings:
        """The settings as they apply to this attack and this trainer."""
        if self._build_model is None:
            if settings.init != "fixed" or settings.init_scale != 1:
                raise SettingError(
                    "A trainer that takes arrays chooses its own start: leave init out."
                )
            if settings.neighbours.blanks and config.sampler.fixed_size:
                raise SettingError(
                    "Under shuffling, add needs records whose loss is 0, which a trainer that "
                    "takes arrays cannot be given. Use neighbours=replace."
                )
            settings = dataclasses.replace(settings, access="outputs")
        if isinstance(attack, GradientCanaries) and (
            settings.trainer or settings.access != "weights"
        ):
            raise SettingError("Gradient canaries need the built-in trainer and access=weights.")
        if isinstance(attack, OneRunAttack):
            if settings.time_budget or settings.stop_early:
                raise SettingError(
                    "time_budget and stop_early are for paired audits, not for one run."
                )
            if settings.init == "crafted" and not isinstance(attack, GradientCanaries):
                raise SettingError(f"There is no crafted start for the {attack.name} attack.")
            return settings
        sizes = settings.poison_size or tuple(k for k in attack.sizes() if 2 * k <= config.size)
        if not sizes or 2 * sizes[-1] > config.size:
            raise SettingError(f"The poison may be at most half of the {config.size} records.")
        return dataclasses.replace(settings, poison_size=sizes)

    def _describe(self, config: DPConfig, attack: Any, settings: Settings) -> dict[str, Any]:
        options = {
            key: value
            for key, value in vars(attack).items()
            if key in ("tune", "valid_range", "count", "label", "trigger_size")
        }
        described = {
            **vars(config),
            **vars(settings),
            "neighbours": settings.neighbours.name,
            "attack": attack.name,
            **options,
            "dataset": self._records.name,
            "classes": list(self._records.classes),
            "public_data": self._public,
            "trainer": settings.trainer and functions.label(settings.trainer),
            "model": self._build_model and functions.label(self._build_model),
            "frozen_layers": self._target.split is not None,
        }
        # As result.json will hold them: NumPy numbers become plain, paths text and tuples lists.
        text = json.dumps(described, default=lambda v: v.item() if hasattr(v, "item") else str(v))
        return dict(json.loads(text))

    @functools.cached_property
    def _digests(self) -> dict[str, str]:
        file, state = reuse.model_file(self._build_model), self._setup.keras_state
        return {
            **({"Keras's setup": " ".join(map(str, state.settings))} if state else {}),
            "the data's digest": fingerprint(self._records.x, self._records.y),
            "the model's digest": fingerprint(self._build_model, self._as_built),
            **({"the digest of the model file's layers": layers_digest(file)} if file else {}),
        }

    def _identity(
        self, described: dict[str, Any], attack: Any, settings: Settings
    ) -> dict[str, Any]:
        if settings.output_dir is None:
            return {}
        own_code = [vars(attack)] if reuse.is_users_attack(attack) else []
        return {
            **{key: value for key, value in described.items() if key not in _FREE},
            **self._digests,
            "the trainer's digest": fingerprint(settings.trainer, described["python"]),
            "the poison's digest": fingerprint(own_code),
        }

    def _open_pool(self, config: DPConfig, attack: Any, settings: Settings) -> Pool:
        trials = settings.trials or DEFAULT_TRIALS
        count = attack.runs if isinstance(attack, OneRunAttack) else 3 * trials
        options = ("python", "workers", "trial_timeout", "ray_address")
        return placement.open_pool(
            self._setup, config, count, **{o: getattr(settings, o) for o in options}
        )


def _path(settings: Settings) -> pathlib.Path | None:
    return pathlib.Path(settings.output_dir).expanduser() if settings.output_dir else None
