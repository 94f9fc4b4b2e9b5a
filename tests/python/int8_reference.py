"""The int8 wire as docs/api.md defines it, on NumPy's arrays of finite fp32."""

import numpy as np


def int8_rounded(values):
    blocks = np.pad(values.reshape(-1), (0, -values.size % 32)).reshape(-1, 32)
    step = np.maximum(np.abs(blocks).max(1, keepdims=True) / np.float32(127), np.float32(2.0**-126))
    fraction, exponent = np.frexp(step)
    scale = np.ldexp(np.ceil(fraction * 256) / 256, exponent)  # a bf16 has 8 significant bits
    rounded = np.rint(blocks * (np.float32(1) / scale)) * scale
    return rounded.reshape(-1)[: values.size].reshape(values.shape)


def int8_sum(inputs):
    return int8_rounded(sum(map(int8_rounded, inputs)))
