"""PTX's types. A register is a uint64 array with each thread's bits."""

import re

import numpy as np


def width(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(re.search(r"\d+", kind)[0])


def decode(bits, kind):
    if kind.endswith("x2"):
        return np.stack([decode(bits, kind[:-2]), decode(bits >> 16, kind[:-2])])
    if kind == "bf16":
        return decode(bits << 16, "f32")
    size = width(kind) // 8
    if kind[0] == "f":
        return bits.astype(f"u{size}").view(f"f{size}").astype(np.float32)
    if kind[0] == "s":
        return bits.astype(f"u{size}").view(f"i{size}").astype(np.int64)
    return bits & (2 ** width(kind) - 1)


def encode(numbers, kind):
    if kind.endswith("x2"):
        return encode(numbers[0], kind[:-2]) | encode(numbers[1], kind[:-2]) << 16
    if kind == "bf16":
        bits = encode(numbers, "f32")
        return np.where(np.isnan(numbers), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    if kind[0] == "f":
        size = width(kind) // 8
        return numbers.astype(f"f{size}").view(f"u{size}").astype(np.uint64)
    return numbers.astype(np.uint64) & (2 ** width(kind) - 1)
