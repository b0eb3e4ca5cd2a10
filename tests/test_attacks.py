"""What holds for every registered attack, and for one from outside the package."""

import contextlib
import dataclasses
import itertools
import runpy

import numpy as np
import pytest

import tfaudit
from tfaudit import SettingError, run
from tfaudit.attacks.registry import ATTACKS, python_call, resolve_attack
from tfaudit.audits.designs import design_of
from tfaudit.audits.preparation import prepare
from tfaudit.audits.settings import STARTS, Settings
from tfaudit.audits.threat_model import ThreatModel
from tfaudit.data.loading import to_records
from tfaudit.mechanism.neighbours import NEIGHBOURS
from tfaudit.report import repeat
from tfaudit.trials.digests import fingerprint
from tfaudit.trials.identity import plain
from tfaudit.trials.jobs import Observation
from tfaudit.trials.runner import Progress, TrialRunner
from tfaudit.trials.store import Store

X = np.random.default_rng(0).random((60, 24)).astype("float32")
Y, SIZE, RANGE = np.arange(60) % 3, 3, (0.0, 1.0)
CONFIG = tfaudit.DPConfig(batch_size=20, epochs=1, records=60)
REFUSED = {
    *(("membership", "flip", init) for init in STARTS),
    *itertools.product(("membership", "canaries", "pool"), NEIGHBOURS, ["crafted"]),
}
OUTSIDE = """
import dataclasses

import numpy as np

import tfaudit


@dataclasses.dataclass(frozen=True)
class Corner(tfaudit.Attack):
    brightness: float = 5.0
    seed: int = 7

    def plan(self, view, context):
        x = np.zeros_like(view.x[: context.size])
        x[:, 0, 0] = self.brightness
        slots = context.rng.choice(len(view.x), context.size, replace=False)
        labels = np.ones(context.size, int)
        poison, query = tfaudit.Change(slots, x, labels), tfaudit.Query(x[:1])
        return [tfaudit.Candidate(poison, 1 - labels, query, lambda z: z[0, 1] - z[0, 0], {})]
"""


class AskedError(Exception):
    """Carries the first arms that an audit would draw evidence from."""


class NoTraining(TrialRunner):
    """Stands in for the trial runner."""

    workers = 1

    def __init__(self, store, seed):
        super().__init__(None, store, seed, Progress())
        self.candidates = None

    def send_candidates(self, inputs):
        self.candidates = inputs

    def observe(self, requests, *_):
        arm, trials, reduce = requests[0][:3]
        if arm.name not in ("pilot", "clean"):
            raise AskedError([request.arm for request in requests])
        inputs = self.candidates if arm.query.candidates else arm.query.queries
        seen = Observation(np.tile([0.0, -1.0, 1.0], (len(inputs), 1)), 1.0)
        return [np.stack([reduce(seen)] * trials)]

    def rounds(self, requests, _):
        """Each of a pool's first trials, as an arm of its own."""
        [request] = requests
        changes = (dealt(request.arm.change, self.candidates, request.deal(n)) for n in range(6))
        raise AskedError([dataclasses.replace(request.arm, change=change) for change in changes])


def dealt(background, inputs, deal):
    joining = tfaudit.Change(deal.slots, inputs[deal.rows], deal.y)
    return background[~np.isin(background.slots, deal.slots)] + joining


@pytest.fixture(scope="module")
def prepared():
    return prepare(tfaudit.model_builder("fnn", (24,), 3), to_records(X, Y), Settings())


@pytest.fixture
def threat(prepared):
    with contextlib.closing(Store(None, {})) as store:

        def make(**given):
            settings = Settings(poison_size=SIZE, **given)
            runner = NoTraining(store, settings.seed)
            send = runner.send_candidates
            return ThreatModel(*prepared, runner, CONFIG, settings, True, send_candidates=send)

        yield make


def arms_of(attack, threat):
    with pytest.raises(AskedError) as asked:
        design_of(attack).checked(attack, threat.settings, len(X))
        design_of(attack).run(attack, threat)
    return asked.value.args[0]


def data_set(change):
    """A row for each record: its values, its label, and whether it is absent."""
    rows = np.column_stack([X, Y, np.zeros(len(X))])
    rows[change.slots] = np.column_stack([change.x, change.y, change.absent])
    return rows


def differing(first, second):
    return int((data_set(first) != data_set(second)).any(1).sum())


def paired_sides_differ_in_k_records(attack, threat, arms):
    for with_, without in zip(arms[::2], arms[1::2], strict=True):
        assert differing(with_.change, without.change) == SIZE
        assert fingerprint(with_.start, with_.query) == fingerprint(without.start, without.query)


def a_coin_decides_one_record(attack, threat, arms):
    canaries = attack.plan(threat.view, threat.context(arms[0].start))
    coins = np.arange(canaries.size) % 2 == 0
    for at in (0, 1, canaries.size - 1):
        other = coins ^ (np.arange(canaries.size) == at)
        (first, pushes), (second, other_pushes) = map(canaries.include, (coins, other))
        assert differing(first, second) + np.sum(pushes != other_pushes) == 1


def a_coin_decides_the_copies_of_one_candidate(attack, threat, arms):
    """A data set is the same background, but for one row of slots for each member."""
    lottery = attack.plan(threat.view, threat.context(arms[0].start))
    draws = [lottery.draw(threat.runner.rng("pool", trial)) for trial in range(len(arms))]
    assert len({tuple(draw.members) for draw in draws}) > 1
    crowd = lottery.crowd.slots if lottery.crowd else []
    background = data_set(lottery.background())
    for arm, draw in zip(arms, draws, strict=True):
        rows, expected = data_set(arm.change), background.copy()
        expected[crowd] = rows[crowd]
        places = draw.deal.slots[: SIZE * len(draw.members)].reshape(-1, SIZE)
        for member, slots in zip(draw.members, places, strict=True):
            row, label = divmod(lottery.candidates[member], lottery.classes)
            assert slots.tolist() in lottery.slots.tolist()
            expected[slots] = [*lottery.inputs[row], label, 0]
        np.testing.assert_array_equal(rows, expected)
        assert len(set(draw.members)) == len(draw.members)
        if not threat.settings.neighbours.blanks:  # Every row of slots holds one of its twins.
            assert (draw.members // 2).tolist() == list(range(len(lottery.slots)))
    if threat.settings.neighbours.blanks:
        assert background[lottery.slots, -1].all()
    if threat.settings.neighbours.flips:
        inputs, labels = np.divmod(lottery.candidates.reshape(-1, 2).T, lottery.classes)
        assert (inputs[0] == inputs[1]).all()
        assert (labels[0] != labels[1]).all()


NEIGHBOURING = {
    "pool": a_coin_decides_the_copies_of_one_candidate,
    "paired": paired_sides_differ_in_k_records,
    "one run": a_coin_decides_one_record,
}


@pytest.mark.parametrize("init", STARTS)
@pytest.mark.parametrize("neighbours", NEIGHBOURS)
@pytest.mark.parametrize("name", ATTACKS)
def test_every_attack_makes_valid_neighbours_from_the_seed_alone(threat, name, neighbours, init):
    attack, model = (
        resolve_attack(name, valid_range=RANGE),
        threat(neighbours=neighbours, init=init),
    )
    if (name, neighbours, init) in REFUSED:
        with pytest.raises(SettingError, match=name):
            arms_of(attack, model)
        return
    before = fingerprint(model.view.x, model.view.y, model.view.model.get_weights())
    arms = arms_of(attack, model)
    NEIGHBOURING[attack.design](attack, model, arms)
    for arm in arms:
        change, start = arm.change, arm.start
        assert len(set(change.slots) & set(range(len(X)))) == len(change.slots)
        assert set(change.y) <= set(Y)
        assert ((change.x >= RANGE[0]) & (change.x <= RANGE[1])).all()
        assert NEIGHBOURS[neighbours].blanks or not change.absent.any()
        assert np.isfinite(arm.query.queries).all()
        assert (start.trainable is not None, start.known) == (init == "crafted", init != "random")
        assert all(np.isfinite(weight).all() for weight in start.trainable or [])

    def contents(arms):
        return fingerprint([(vars(arm.change), arm.start, arm.query, arm.pushes) for arm in arms])

    assert contents(arms_of(attack, model)) == contents(arms)
    assert contents(arms_of(attack, threat(neighbours=neighbours, init=init, seed=1))) != contents(
        arms
    )
    assert fingerprint(model.view.x, model.view.y, model.view.model.get_weights()) == before


@pytest.mark.parametrize("name", ATTACKS)
def test_no_attack_reads_weights_with_access_to_outputs(threat, name):
    for arm in arms_of(resolve_attack(name), threat(access="outputs")):
        assert (arm.query.contrast, arm.query.coordinates, arm.query.steps) == (None, None, None)


@pytest.mark.parametrize("name", ATTACKS)
def test_every_attack_is_public_and_its_call_makes_it_again(name):
    attack = resolve_attack(name, valid_range=RANGE, count=5, tune=False)
    settings = {"attack": name} | {key: plain(value) for key, value in attack.options().items()}
    assert eval(python_call(settings)) == attack


@pytest.fixture
def corner(tmp_path):
    (tmp_path / "mine.py").write_text(OUTSIDE)
    return runpy.run_path(str(tmp_path / "mine.py"))["Corner"]


@pytest.mark.slow
def test_an_attack_from_outside_is_audited_repeated_and_told_apart(quick_audit, corner, tmp_path):
    result = quick_audit(poison=corner(6.0), output_dir=tmp_path / "out")
    assert result.epsilon_lower > 0
    assert [result.settings[key] for key in ("attack", "brightness", "seed")] == ["Corner", 6, 0]
    loaded = tfaudit.load_result(tmp_path / "out")
    assert "poison=Corner(brightness=6.0, seed=7)" in repeat.python_call(loaded)
    assert "Corner(brightness=6.0, seed=7)" in loaded.html()
    for other, difference in (
        (corner(), "brightness was 6.0"),
        (corner(6.0, 8), "poison's digest"),
    ):
        with pytest.raises(SettingError, match=difference):
            quick_audit(poison=other, output_dir=tmp_path / "out")
    (tmp_path / "mine.py").write_text(OUTSIDE.replace("x[:, 0, 0]", "x[:, 0, 1]"))
    edited = runpy.run_path(str(tmp_path / "mine.py"))["Corner"]
    with pytest.raises(SettingError, match="attack's code"):
        quick_audit(poison=edited(6.0), output_dir=tmp_path / "out")


@pytest.mark.slow
def test_an_attack_from_outside_is_a_flag(corner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "run --attack=mine.py:Corner --classes=3,8 --epochs=1 --trials=4 --poison_size=1"
    run.FLAGS.unparse_flags()
    run.FLAGS(flags.split())
    assert run.audit("").settings["attack"] == "Corner"


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ("clip", "must be one of backdoor, clipbkd"),
        ("missing.py:Mine", "Cannot read missing.py"),
        ("{}:plan", "has no function plan"),
        ("{}:Other", "subclass of tfaudit.Attack"),
        ("{}:Needy", "cannot be made: TypeError"),
    ],
)
def test_what_is_no_attack_is_refused(tmp_path, attack, message):
    more = "\nclass Other: ...\nclass Needy(Corner):\n    def __init__(self, a): ..."
    (tmp_path / "mine.py").write_text(OUTSIDE + more)
    with pytest.raises(SettingError, match=message):
        resolve_attack(attack.format(tmp_path / "mine.py"))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda found: found,
        lambda found: [],
        lambda found: [found._replace(poison=found.poison[:1])],
        lambda found: [found._replace(flipped=found.flipped + 3)],
        lambda found: [found._replace(poison=dataclasses.replace(found.poison, y=-found.poison.y))],
        lambda found: [found._replace(query=tfaudit.Query(X[0]))],
        lambda found: [found._replace(query=tfaudit.Query(X[:1] * np.nan))],
        lambda found: [found._replace(flipped=found.flipped / 1)],
    ],
)
def test_a_plan_that_is_not_valid_is_refused(threat, spoil):
    class Spoilt(tfaudit.Backdoor):
        def plan(self, view, context):
            return spoil(*super().plan(view, context))

    with pytest.raises(SettingError, match=r"plan must be|A poison needs"):
        arms_of(Spoilt(), threat())


@pytest.mark.parametrize(
    ("include", "cause"),
    [
        (lambda coins: tfaudit.Change(np.arange(4), X[:4], Y[:4])[coins], "is a blank"),
        (lambda coins: tfaudit.Change(np.arange(8), X[:8], Y[:8], ~coins.repeat(2)), "one record"),
    ],
)
def test_a_coin_that_decides_more_than_an_added_record_is_refused(threat, include, cause):
    class Greedy(tfaudit.Attack):
        design = "one run"

        def plan(self, view, context):
            return tfaudit.CanarySet(4, lambda coins: (include(coins), None), tfaudit.Query(X), len)

    with pytest.raises(SettingError, match=cause):
        arms_of(Greedy(), threat())


def uniform_trainer(x, y, config):
    return lambda inputs: np.random.default_rng(config.seed).normal(size=(len(inputs), 3))


@pytest.mark.slow
def test_an_attacks_options_tell_nothing_of_private_records(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Versioned(tfaudit.Backdoor):
        version: int = 3

    labels, options = np.array(["hiv_pos", "b", "c"])[Y], {"trainer": uniform_trainer, "trials": 2}
    for kind in (tfaudit.Backdoor, Versioned):
        folder = tmp_path / kind.__name__
        tfaudit.audit(None, X, labels, poison=kind("hiv_pos"), output_dir=folder, **options)
        assert not any(b"hiv_pos" in file.read_bytes() for file in folder.iterdir())
        with pytest.raises(SettingError, match="label was"):
            tfaudit.audit(None, X, labels, poison=kind("b"), output_dir=folder, **options)
