"""One model, its data and its workers. The audits of a sweep share them."""

import contextlib
import dataclasses
import functools
import math
import pathlib
from typing import TYPE_CHECKING

from tfaudit import models
from tfaudit.attacks import registry
from tfaudit.attacks.base import Attack
from tfaudit.audits import compiled, reuse
from tfaudit.audits.designs import design_of
from tfaudit.audits.preparation import prepare, seeded
from tfaudit.audits.results import AuditResult, unsupported_claim
from tfaudit.audits.settings import Settings
from tfaudit.audits.threat_model import ThreatModel
from tfaudit.audits.training import Cell
from tfaudit.data.records import Records
from tfaudit.errors import SettingError
from tfaudit.mechanism import accounting
from tfaudit.mechanism.config import DPConfig
from tfaudit.trials.digests import fingerprint, layers_digest, secret_of
from tfaudit.trials.identity import Identity, Part, Role, parts_of, plain
from tfaudit.trials.pools import placement
from tfaudit.trials.runner import Progress, TrialRunner
from tfaudit.trials.store import Store

if TYPE_CHECKING:
    import keras


class Session:
    """Runs audits with one attack. `settings` are what those audits have in common."""

    def __init__(
        self, builder: models.Builder | None, records: Records, attack: Attack, settings: Settings
    ) -> None:
        self._builder, self._records, self._attack = builder, records, attack
        self._design, self._common = design_of(attack), settings
        self._view, self._setup = prepare(builder, records, settings)
        self._as_built = self._view.keras_model.get_weights() if builder else None
        self._pool: placement.OnDemand | None = None
        self._public = records.public
        self._secret = b"" if self._public else secret_of(records.x, records.y)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
        if self._as_built:  # The builder may have handed out layers that its caller still uses.
            self._view.keras_model.set_weights(self._as_built)

    def checked(self, cell: Cell) -> Cell:
        """With the settings as they apply to this attack and this trainer."""
        attack, settings = self._attack, cell.settings
        if settings.sees_steps and not (self._builder and self._design.reads_steps):
            raise SettingError(
                f"Only the pool reads checkpoints, and the attack here is {attack.name}. Use "
                "--attack=pool, or access=weights."
                if self._builder
                else "A trainer that takes arrays shows no checkpoints: leave access out."
            )
        if self._builder is None:
            if settings.init != "fixed" or settings.init_scale != 1:
                raise SettingError(
                    "A trainer that takes arrays chooses its own start: leave init out."
                )
            if settings.neighbours.blanks and cell.config.sampler.fixed_size:
                raise SettingError(
                    "Under shuffling, add needs records whose loss is 0, which a trainer that "
                    "takes arrays cannot be given. Use neighbours=replace."
                )
            settings = dataclasses.replace(settings, access="outputs")
        if attack.white_box and (settings.trainer or settings.access == "outputs"):
            raise SettingError(
                f"The {attack.name} attack needs the built-in trainer and access=weights."
            )
        return cell._replace(settings=self._design.checked(attack, settings, cell.config.size))

    def identity(self, cell: Cell) -> Identity:
        attack, records = self._attack, self._records
        parts = Identity(parts_of(cell.config) | parts_of(cell.settings), attack=Part(attack.name))
        if self._design.any_length:  # A longer audit goes on from a shorter one, at no cost.
            for key in ("trials", "time_budget"):
                parts[key] = dataclasses.replace(parts[key], role=Role.SHOWN)
        if cell.epsilon:  # So that its folder is found, even if the accountant changes.
            parts["epsilon"] = Part(cell.epsilon, Role.NAMES)
            parts["noise_multiplier"] = Part(cell.config.noise_multiplier, ~Role.NAMES)
        parts.update(
            dataset=Part(records.name, Role.QUESTION),
            classes=Part(records.classes, secret=self._secret),
            public_data=Part(self._public),
            model=Part(self._builder),
            frozen_layers=Part(self._view.split is not None),
        )
        options, defaults = attack.options(), attack.defaults()
        for key, value in options.items():  # One that is named like a setting binds by its digest.
            harmless = key == "valid_range" or (isinstance(value, (int, float)) and key != "label")
            part = Part(value, default=defaults.get(key), secret=b"" if harmless else self._secret)
            if key != "version":  # That is the identity's own.
                parts.setdefault(key, part)
        if not type(attack).__module__.startswith("tfaudit."):
            parts["attack_call"] = Part(registry.call_of(attack), Role.SHOWN)
            parts["the attack's code"] = Part(fingerprint(type(attack)), Role.DIGEST)
        return Identity(parts | self._digests) if self._common.output_dir else parts

    @functools.cached_property
    def _digests(self) -> dict[str, Part]:
        """Their names are stored, and older folders lack some."""
        common, state, file = self._common, self._setup.keras_state, reuse.model_file(self._builder)
        attack = self._attack
        own_attack = [] if registry.is_built_in(attack) else [vars(attack) | attack.options()]
        public = {
            "Keras's setup": state and " ".join(map(str, state.settings)),
            "the model's digest": fingerprint(self._builder, self._as_built),
            "the digest of the model file's layers": file and layers_digest(file),
            "the trainer's digest": fingerprint(common.trainer, plain(common.python)),
        }
        private = {
            "the data's digest": fingerprint(self._records.x, self._records.y),
            "the poison's digest": fingerprint(own_attack),
        }
        return {key: Part(value, Role.DIGEST) for key, value in public.items() if value} | {
            key: Part(value, Role.DIGEST, secret=self._secret) for key, value in private.items()
        }

    def audit(
        self,
        cell: Cell,
        report_folder: pathlib.Path | None,
        progress: Progress,
        began: float,
        audits: int,
    ) -> AuditResult:
        """Of a checked cell. `began` is when the time budget started, on the monotonic clock.
        It is one of `audits` in its sweep."""
        config, settings, attack = cell.config, cell.settings, self._attack
        claim, identity = self._claim(config, settings, progress), self.identity(cell)
        if unused := self._compiled_with(config):
            progress.say(compiled.sentence(unused, config.learning_rate))
        open_store = functools.partial(Store, settings.folder, identity, self._secret)
        store, recheck = reuse.resume(
            open_store, self._builder, attack, settings, report_folder, progress
        )
        with contextlib.closing(store):
            self._pool = self._pool or self._open_pool(config, settings)
            runner = TrialRunner(
                self._pool, store, settings.seed, progress, recheck, bool(settings.trainer)
            )
            may_show = self._public or settings.include_records
            threat = ThreatModel(
                self._view,
                self._setup,
                runner,
                config,
                settings,
                may_show,
                claim,
                deadline=began + (settings.time_budget or math.inf),
                audits=audits,
                send_candidates=self._pool.send_candidates,
            )
            result = self._design.run(attack, threat)
            store.set_note("interrupted", result.interrupted)
            shown = identity.settings() | {"device": store.note("device")}
            if not may_show:
                given = attack.options().keys() & identity.keys()
                if hidden := [k for k in given if identity[k].secret and shown[k] is not None]:
                    shown |= dict.fromkeys(hidden) | {"attack_call": "your_poison"}
                shown["classes"] = list(range(len(self._records.classes)))
            if self._builder is None:
                shown |= {"init": None, "init_scale": None}
            return dataclasses.replace(
                result,
                holds_records=not self._public and (may_show or store.reveals_records()),
                models_trained=runner.models_used,
                models_reused=runner.models_reused,
                compiled_with=unused,
                training_seconds=store.note("seconds", 0.0),
                settings=shown,
            )

    def _claim(self, config: DPConfig, settings: Settings, progress: Progress) -> float:
        promised = accounting.epsilon_upper_bound(config, settings.delta, settings.neighbours)
        claim = promised if settings.claimed_epsilon is None else settings.claimed_epsilon
        warning = unsupported_claim(claim, promised, config.noise_multiplier)
        if warning and settings.claims_mechanism:
            progress.say(warning)
        return claim

    def _compiled_with(self, config: DPConfig) -> dict[str, str]:
        whole = getattr(self._builder, "func", None) is models.load_model
        file = reuse.model_file(self._builder) if whole else None
        return compiled.not_used(self._compiled_model, file, config, bool(self._common.trainer))

    @functools.cached_property
    def _compiled_model(self) -> "keras.Model | None":
        """The attacker's model has lost the wrapper of `make_private`, which was compiled."""
        builder = self._builder
        if not builder or self._view.keras_model.compiled or reuse.is_built_in(builder):
            return self._view.model
        with seeded(self._common.seed):
            return builder()

    def _open_pool(self, config: DPConfig, settings: Settings) -> placement.OnDemand:
        count = self._design.models(self._attack, settings)
        where = settings.python, settings.workers, settings.trial_timeout, settings.ray_address
        return placement.OnDemand(
            self._setup, lambda setup: placement.open_pool(setup, config, count, *where)
        )
