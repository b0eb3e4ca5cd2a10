"""Noise and batches have the laws that the accountant assumes."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import tfaudit
from tfaudit.dp import noise

SECRET = tf.constant(noise.draw_secret(np.random.default_rng(0))[0])


@pytest.mark.parametrize(
    ("key_and_counter", "expected"),
    [
        ([0, 0, 0, 0], [0x6B200159, 0x99BA4EFE]),
        ([0xFFFFFFFF] * 4, [0x1CB996FC, 0xBB002BE7]),
        ([0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3], [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_threefry_gives_its_published_answers(key_and_counter, expected):
    assert [
        int(word) for word in noise.random_words(tf.constant(key_and_counter, tf.uint32), 0, 0)
    ] == expected


@pytest.mark.parametrize(("zeros", "reach"), [(0, 7.4), (1, 9.9), (8, 20), (30, 37)])
def test_the_transform_is_box_muller_out_to_37_deviations(zeros, reach):
    rng = np.random.default_rng(0)
    words, further = (rng.integers(2**32, size=n, dtype=np.uint32) for n in ((2, 10_000), 30))
    words[0, :5000] >>= np.arange(5000, dtype=np.uint32) % 32
    words[:, 0] = further[:zeros] = 0
    rest = (2 * int.from_bytes(further.astype(">u4").tobytes()) + 1) / 2**961
    uniform = (words[0] + (words[1] % 256 + rest) / 256) / 2**32
    exact = np.sqrt(-2 * np.log(uniform)) * np.sin(np.pi * ((words[1] // 256 + 0.5) / 2**24 - 0.5))
    found = tf.function(noise.normal_from_words, jit_compile=True)(*words, further)
    np.testing.assert_allclose(found, exact, atol=2e-5)
    assert exact[0] < -reach


def test_noise_is_gaussian_in_its_tails_and_independent():
    draws = np.stack(
        [noise.standard_normal(SECRET, tf.constant(step), 2_000_000) for step in range(10)]
    )
    assert stats.kstest(draws[0], "norm").pvalue > 1e-3
    for limit in (2, 3, 4, 4.75):
        for side in (draws > limit, draws < -limit):
            assert stats.binomtest(int(side.sum()), draws.size, stats.norm.sf(limit)).pvalue > 1e-3
    related = np.corrcoef(
        [draws[0, 1:], draws[0, :-1], draws[1, 1:], draws[1, :-1], draws[0, 1:] ** 2]
    )
    assert np.abs(related - np.eye(5)).max() < 0.003


def test_poisson_batches_are_independent_coins():
    config = tfaudit.DPConfig(batch_size=10, epochs=2000, records=100)
    coins = np.array(
        [np.bincount(rows, minlength=100) for rows in tfaudit.draw_batches(config, seed=0)]
    )
    assert coins.shape == (20_000, 100)
    assert coins.max() == 1
    assert (coins.sum(1).mean(), coins.sum(1).var()) == pytest.approx((10, 9), rel=0.03)
    np.testing.assert_allclose(coins.mean(0), 0.1, atol=0.009)
    assert abs(np.corrcoef(coins[1:].ravel(), coins[:-1].ravel())[0, 1]) < 0.003


def test_shuffled_batches_use_each_record_once_an_epoch_in_a_new_order():
    batches = list(
        tfaudit.draw_batches(
            tfaudit.DPConfig(batch_size=4, epochs=2, sampling="shuffle", records=10), 0
        )
    )
    assert list(map(len, batches)) == [4, 4, 2] * 2
    first, second = np.concatenate(batches).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
