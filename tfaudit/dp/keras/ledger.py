"""What a model's weights have spent of the privacy budget.

The record stays with each trained variable, in whatever model it is put next, and a copy of its
values finds the record again by their digest. Values that training here did not produce show
that something else changed them, or, by their stamp, that they were trained in another program.
"""

import contextlib
import dataclasses
import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfaudit.dp.keras.stamp import has_stamp, stamped
from tfaudit.dp.layers import unique_layers
from tfaudit.errors import SettingError
from tfaudit.mechanism.samplers.base import Spend

FORMAT_VERSION = 2

OWN_LOOP = "private_step has trained them, on batches that tfaudit did not draw"
_CHANGED = "something other than this model's fit has changed them"
_NOT_SAVED = "they were trained privately, and then saved or copied without their budget"


class Charge(NamedTuple):
    """Steps at one noise level. Tags let charges from any source merge: loading an older
    checkpoint refunds nothing, and charges nothing twice.

    Attributes:
        fixed_size: whether the records' places mattered, so that none can simply be added.
        steered_by: what chose how training went, from figures that are not private.
        planned: the repeats that are paid for when training is steered, however few are taken.
        unknown: why nothing is known of some training. Then there is no ε.
    """

    tag: int
    rate: float = 1.0
    noise_multiplier: float = 0.0
    repeats: int = 1
    fixed_size: bool = False
    steered_by: str = ""
    planned: int = 0
    unknown: str = ""

    @property
    def spend(self) -> Spend:
        return Spend(self.rate, self.noise_multiplier, max(self.repeats, self.planned))


def new_tag() -> int:
    return secrets.randbits(50)  # Exact in any JSON reader, and unrelated to any seed.


def _unknown(reason: str) -> Charge:
    return Charge(int(_digest(np.array(reason))[:12], 16), unknown=reason)


@dataclasses.dataclass
class _History:
    """One variable's charges, and the digests of the values for which they are the whole story."""

    charges: dict[int, Charge] = dataclasses.field(default_factory=dict)
    values: set[str] = dataclasses.field(default_factory=set)
    in_training: bool = False
    latest: str = ""  # The digest at the last review, whether it is explained or not.

    def add(self, charges: Iterable[Charge]) -> None:
        for charge in charges:
            held = self.charges.get(charge.tag, charge)
            self.charges[charge.tag] = max(held, charge, key=lambda c: (c.repeats, c.planned))


_trained_values: dict[str, _History] = {}


def _history(variable: keras.Variable) -> _History:
    history: _History = vars(variable).setdefault("_privacy_history", _History())
    return history


def _digest(values: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).view(np.uint8).data).hexdigest()[:16]


def mark_unknown(model: keras.Layer, reason: str) -> None:
    for variable in model.trainable_weights:
        _history(variable).add([_unknown(reason)])


class Ledger(tf.train.experimental.PythonState):
    """The charges of one model. A tf.train.Checkpoint saves and restores it by itself."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._own = _History()  # Also holds what is loaded before the model has variables.
        self._training: list[tuple[keras.Variable, str]] = []  # With digests from fit's start.
        self._plain_steps = self._steps_of_plain_fit()
        self.charges()  # Weights that were copied in are known now, and may not be later.

    def charges(self) -> list[Charge]:
        steps = self._steps_of_plain_fit()
        if steps > self._plain_steps and not self._own.in_training:  # It may share fit's optimizer.
            mark_unknown(self._model, _CHANGED)
        self._plain_steps = steps
        found, weights = _History(dict(self._own.charges)), self._model.weights
        reasons = list(map(_review, weights))
        for variable in weights:
            found.add(_history(variable).charges.values())
        # Until something is spent, a change is only the choice of a start.
        found.add(_unknown(r) for r in reasons if r and (r != _CHANGED or found.charges))
        return sorted(found.charges.values())

    def spends(self) -> list[Spend]:
        return [charge.spend for charge in self.charges()]

    @contextlib.contextmanager
    def training(self) -> Iterator[list[Charge]]:
        """While `fit` runs, all that happens to the weights follows from its steps. Gives the
        charges from before."""
        trained = self._model.trainable_weights  # Freezing one later does not stop its training.
        self._add(before := self.charges(), trained)
        for history in map(_history, self._model.weights):
            history.values.add(history.latest)
        self._training = [(variable, _history(variable).latest) for variable in trained]
        for history in self._histories_in_training():
            history.in_training = True
        try:
            yield before
        finally:
            self.stamp()
            self.charges()
            for history in self._histories_in_training():
                history.in_training = False
            self._training = []

    def _histories_in_training(self) -> list[_History]:
        return [self._own, *(_history(variable) for variable, _ in self._training)]

    def stamp(self) -> None:
        """Marks the variables that this call of `fit` has changed, unless it had no noise."""
        if not any(charge.noise_multiplier for charge in self._own.charges.values()):
            return
        for variable, start in self._training:
            values = variable.numpy()
            due = not has_stamp(values) and _digest(values) != start and np.isfinite(values).all()
            if due and (marked := stamped(values)) is not None:
                variable.assign(marked)

    def charge(self, charge: Charge) -> None:
        """Sets what one call of `fit` has spent at one noise level so far."""
        for history in self._histories_in_training():
            history.charges[charge.tag] = charge

    def take_over_plan(self, repeats: int) -> None:
        """A resumed `fit` takes steps that were paid for as planned, and pays for them itself."""
        for charge in self.charges():
            if (taken := min(charge.planned - charge.repeats, repeats)) > 0:
                self.charge(charge._replace(planned=charge.planned - taken))
                repeats -= taken

    def vouch(self, charges: Iterable[Charge]) -> None:
        """Takes these charges, and those already known, as the whole story of today's weights."""
        known = [charge for charge in self.charges() if not charge.unknown]
        self._own.charges, variables = {}, self._involved()
        for history in map(_history, self._model.weights):
            history.charges = {}
            history.values.add(history.latest)
        self._add([*known, *charges], variables)

    def serialize(self) -> str:
        """The charges, and by their places the digests of the trained and the frozen variables."""
        charges = [charge._asdict() for charge in self.charges()]
        saved: dict[str, Any] = {"trained": {}, "frozen": {}}
        involved, merged = set(map(id, self._involved())), set(map(id, self._under_lora()))
        for place, variable in enumerate(self._model.weights if charges else ()):
            digest = None if id(variable) in merged else _history(variable).latest
            saved["trained" if id(variable) in involved | merged else "frozen"][place] = digest
        return json.dumps({"format": FORMAT_VERSION, "charges": charges, **saved})

    def deserialize(self, text: str | bytes) -> None:
        saved = json.loads(text)
        if saved["format"] > FORMAT_VERSION:
            raise SettingError("This model was saved by a newer tfaudit. Upgrade to load it.")
        charges = charges_from(saved["charges"])
        if self._own.in_training:  # Restored by a fit that goes on with the plan, and pays for it.
            charges = [charge._replace(planned=0) for charge in charges]
        loaded, digests = _History(), saved["trained"] | saved["frozen"]
        loaded.add(charges)
        _trained_values.update(dict.fromkeys(filter(None, saved["trained"].values()), loaded))
        places = {str(place): variable for place, variable in enumerate(self._model.weights)}
        for place in places.keys() & digests.keys():
            variable, history = places[place], _history(places[place])
            if digests[place] is None:  # Whatever is loaded next is taken for it.
                history.values.clear()
                continue
            if not _review(variable):  # With skip_mismatch, it may keep today's values.
                history.values.add(history.latest)
            history.values.add(digests[place])
        self._add(charges, [places[place] for place in places.keys() & saved["trained"].keys()])

    def load_format_1(self, rows: np.ndarray) -> None:
        """Rows of format, tag, rate, noise multiplier and repeats. They say nothing of which
        weights were trained, nor whether a rate of 1 was a shuffle."""
        charges = [
            Charge(int(tag), rate, noise, int(repeats), fixed_size=rate == 1)
            for _, tag, rate, noise, repeats in rows.tolist()
        ]
        for history in (self._own, *map(_history, self._model.weights)):
            history.charges.pop(_unknown(_NOT_SAVED).tag, None)
            history.values.clear()
            history.add(charges)

    def expect_format_1(self) -> None:
        """Until those rows come, nothing is known. An .h5 file never held them."""
        self._add([_unknown(_NOT_SAVED)], self._model.weights)

    def _add(self, charges: list[Charge], variables: Iterable[keras.Variable]) -> None:
        for history in (self._own, *map(_history, variables)):
            history.add(charges)

    def _involved(self) -> list[keras.Variable]:
        return [v for v in self._model.weights if v.trainable or _history(v).charges]

    def _under_lora(self) -> list[keras.Variable]:
        """Keras saves other values than these: it adds the factors' product to the kernel."""
        layers = unique_layers(self._model)
        return [
            v for layer in layers if getattr(layer, "lora_enabled", False) for v in layer.weights
        ]

    def _steps_of_plain_fit(self) -> int:
        """Before the first private step, only this tells training from loading a start."""
        fitted = (m for m in unique_layers(self._model) if getattr(m, "train_function", None))
        return sum(int(model.optimizer.iterations) for model in fitted)


def _review(variable: keras.Variable) -> str | None:
    """Brings a variable's history up to date. If it does not explain today's values, says why."""
    history, values = _history(variable), variable.numpy()
    digest = history.latest = _digest(values)
    if digest in history.values:
        return None
    varied = values.size and values.min() != values.max()  # Many variables start as constants.
    if history.in_training:
        if varied:
            _trained_values[digest] = _History(dict(history.charges))
    elif varied and digest in _trained_values:
        history.add(_trained_values[digest].charges.values())
    elif not history.charges and has_stamp(values):
        return _NOT_SAVED
    elif history.values:
        return _CHANGED
    elif not history.charges:
        return None
    history.values.add(digest)
    return None


def charges_from(budget: Any) -> list[Charge]:
    """From the dicts that `PrivateModel.budget` gives."""
    try:
        charges = [Charge(**entry) for entry in budget]
        if all(0 < c.rate <= 1 and min(c.noise_multiplier, c.repeats) >= 0 for c in charges):
            return charges
    except TypeError:
        pass
    raise SettingError(f"Expected a private model's budget() or a DPConfig, not {budget!r:.200}.")
