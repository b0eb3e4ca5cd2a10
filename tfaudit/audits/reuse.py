"""Which stored trials an audit may go on from.

No digest sees all that users' code depends on: a configuration file, the environment, an installed
package. So its finished audits are reused only on request, and the others are rechecked.
"""

import functools
import pathlib
from collections.abc import Callable

from tfaudit import models
from tfaudit.attacks import registry
from tfaudit.attacks.base import Attack
from tfaudit.audits.settings import Settings
from tfaudit.models import Builder
from tfaudit.trials.runner import Progress, Recheck
from tfaudit.trials.store import Store


def model_file(build_model: Builder | None) -> str | None:
    """The .keras file that a built-in builder reads: the whole model, or its frozen layers."""
    return build_model.args[-1] if is_built_in(build_model) else None  # type: ignore[union-attr]


def is_built_in(build_model: Builder | None) -> bool:
    own = models.build_model, models.load_model
    return isinstance(build_model, functools.partial) and build_model.func in own


def resume(
    open_store: Callable[[], Store],
    build_model: Builder | None,
    attack: Attack,
    settings: Settings,
    report_folder: pathlib.Path | None,
    progress: Progress,
) -> tuple[Store, Recheck]:
    """The store to go on from, and when its trials must be trained again to be believed.

    `report_folder` holds a result once the audit, or the sweep that it is part of, has finished.
    """
    users_code = settings.trainer or not (is_built_in(build_model) and registry.is_built_in(attack))
    store = open_store()
    # A sweep that was interrupted while training anew still has its old result.
    finished = all(f and (f / "result.json").exists() for f in (report_folder, store.folder))
    finished &= not store.note("interrupted")
    reuse = not (users_code and finished) if settings.reuse is None else settings.reuse
    if stored := store.trial_count():
        if reuse:
            progress.say(f"Reusing the trials in {store.folder}, which holds {stored:,}.")
        else:
            why = "Your code may have changed since this audit finished (--reuse takes its trials)"
            why = "As asked" if settings.reuse is False else why
            place = store.set_aside()
            progress.say(f"{why}, so all models are trained anew. The old ones are in {place}.")
            store = open_store()
    if not users_code and not model_file(build_model):
        return store, Recheck.NEVER
    return store, Recheck.BEFORE_ADDING if settings.reuse else Recheck.ALWAYS
