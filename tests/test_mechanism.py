"""What holds for every sampler and every kind of neighbours, and how a sampler is added."""

import dataclasses

import numpy as np
import pytest

import tfaudit
from tfaudit.mechanism.neighbours import NEIGHBOURS, Change
from tfaudit.mechanism.samplers import base
from tfaudit.mechanism.samplers.base import SAMPLERS, Sampler


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_record_joins_each_round_at_most_once_and_at_the_claimed_rate(name):
    config = tfaudit.DPConfig(batch_size=10, epochs=300, sampling=name, records=40)
    uses = np.array([np.bincount(rows, minlength=40) for rows in tfaudit.draw_batches(config, 0)])
    assert len(uses) == config.steps
    assert uses.reshape(-1, config.sampler.round_length(config), 40).sum(1).max() == 1
    np.testing.assert_allclose(uses.mean(0), 0.25, atol=0.05)
    assert np.mean(uses.sum(1) <= config.sampler.usual_limit(config)) > 0.93


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_only_an_added_record_is_accounted_as_one(name):
    neighbours, poison = NEIGHBOURS[name], Change(np.arange(2), np.ones((2, 3)), np.ones(2, int))
    other = neighbours.other_side(poison, np.zeros(2, int))
    config = tfaudit.DPConfig(noise_multiplier=4.0, batch_size=10, epochs=1, records=10)
    shift = 1 if other.absent.any() else 2  # Of the sum, in clip norms.
    alone = dataclasses.replace(config, noise_multiplier=4.0 / shift)
    expected = tfaudit.epsilon_upper_bound(alone)
    assert tfaudit.epsilon_upper_bound(config, neighbours=name) == pytest.approx(expected, rel=0.01)
    assert not poison.absent.any()


def test_unknown_names_and_samplers_without_accounting_are_refused(monkeypatch):
    with pytest.raises(tfaudit.SettingError, match="sampling"):
        tfaudit.DPConfig(sampling="uniform")
    with pytest.raises(tfaudit.SettingError, match="neighbours"):
        tfaudit.epsilon_upper_bound(tfaudit.DPConfig(records=999), neighbours="swap")
    monkeypatch.setattr(base, "SAMPLERS", dict(SAMPLERS))
    type("Bare", (Sampler,), {"name": "bare"})
    with pytest.raises(TypeError, match="spend"):
        tfaudit.DPConfig(sampling="bare")


def test_a_new_sampler_inherits_neither_a_name_nor_amplification(monkeypatch):
    monkeypatch.setattr(base, "SAMPLERS", dict(SAMPLERS))
    poisson, draw = SAMPLERS["poisson"], SAMPLERS["shuffle"].draw
    type("Unnamed", (poisson,), {"draw": draw})
    assert type(tfaudit.DPConfig().sampler) is poisson
    for body, cause in (({"name": "poisson"}, "already"), ({"name": "new", "draw": draw}, "spend")):
        with pytest.raises(tfaudit.SettingError, match=cause):
            type("New", (poisson,), body)
    type("Halved", (poisson,), {"name": "halved", "spend": lambda *_: base.Spend(1.0, 0.55, 1)})
    with pytest.raises(tfaudit.SettingError, match="not in noise"):
        tfaudit.calibrate_noise(tfaudit.DPConfig(sampling="halved", records=999), 1.0)
