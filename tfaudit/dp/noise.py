"""Gaussian noise as a pure function of a secret and a step number.

TensorFlow's own normals end at 5.7 standard deviations, cannot be vectorized over one key per
model, and take several times as long on a CPU. Here Threefry-2x32-20 (Salmon et al. 2011) and the
Box-Muller transform are elementwise arithmetic, which XLA fuses into one SIMD loop.
"""

import math

import numpy as np
import tensorflow as tf

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_FURTHER_PAIRS = 15  # 960 bits, about the range of a float64.
_SINE_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(5, -1, -1)]
_xor = tf.bitwise.bitwise_xor


def draw_secret(rng: np.random.Generator) -> np.ndarray:
    """128 bits for the noise, and 128 more for random layers such as Dropout."""
    return rng.integers(2**32, size=(2, 4), dtype=np.uint32)


def random_words(
    secret: tf.Tensor, step: tf.Tensor, index: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Two uniform uint32 for each index. The secret is the cipher's key and counter offset."""
    keys = (secret[0], secret[1], _xor(_xor(secret[0], secret[1]), _KEY_PARITY))
    left = tf.cast(index, tf.uint32) + secret[2] + keys[0]
    right = tf.cast(step, tf.uint32) + secret[3] + keys[1]
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            left += right
            high, low = tf.bitwise.left_shift(right, bits), tf.bitwise.right_shift(right, 32 - bits)
            right = _xor(tf.bitwise.bitwise_or(high, low), left)
        left += keys[block % 3]
        right += keys[(block + 1) % 3] + block
    return left, right


def normal_from_words(first: tf.Tensor, second: tf.Tensor, further: tf.Tensor) -> tf.Tensor:
    """Box-Muller: 40 bits give the radius, and 24 bits give the angle.

    40 bits alone would end at 7.5 deviations, and an output beyond that would prove a record's
    presence. So the `further` words, which all draws share, continue them to a reach of 37.
    """
    scales = 2.0 ** (-32.0 * np.arange(1, further.shape[0] + 1))
    rest = tf.reduce_sum(tf.cast(further, tf.float64) * scales) + scales[-1] / 2
    spare = tf.cast(tf.bitwise.bitwise_and(second, 255), tf.float32)
    leading = tf.cast(first, tf.float32) + spare / 256
    uniform = (leading + tf.cast(rest / 256, tf.float32)) * 2.0**-32
    deepest = tf.cast(tf.math.log(rest) - 40 * math.log(2), tf.float32)  # Too small for float32.
    logarithm = tf.where(leading > 0, tf.math.log(uniform), deepest)
    radius = tf.sqrt(tf.maximum(-2 * logarithm, 0.0))
    grid = tf.cast(tf.bitwise.right_shift(second, 8), tf.float32)
    angle = (grid - (2**23 - 0.5)) * (math.pi / 2**24)
    # XLA's sine is not vectorized. On this half circle the series is exact in float32.
    return radius * angle * tf.math.polyval(_SINE_SERIES, angle * angle)


@tf.function(jit_compile=True, autograph=False)
def standard_normal(secret: tf.Tensor, step: tf.Tensor, size: int) -> tf.Tensor:
    """`size` independent standard normals, fresh for each secret and each step."""
    further = tf.concat(random_words(secret, step, 2**31 - 1 - tf.range(_FURTHER_PAIRS)), 0)
    return normal_from_words(*random_words(secret, step, tf.range(size)), further)
