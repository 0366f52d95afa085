"""The PTX instructions that only compute. Each takes the parts of its name after the first, and its operands' bits."""

import numpy as np

from .values import decode, encode, width

COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def plain(function):
    return lambda name, *operands: encode(function(*(decode(x, name[-1]) for x in operands)), name[-1])


def extreme(keeping_nan, dropping_nan):
    return lambda name, *operands: plain(keeping_nan if "NaN" in name else dropping_nan)(name, *operands)


def shift(function):
    def run(name, x, places):
        x = decode(x, name[-1])
        return encode(function(x, decode(places, "u32").astype(x.dtype)), name[-1])

    return run


def multiply(name, a, b, addend=None):
    kind = name[-1]
    product = decode(a, kind) * decode(b, kind)
    if name[0] == "hi":
        product >>= width(kind)
    kind = f"{kind[0]}{2 * width(kind)}" if name[0] == "wide" else kind
    return encode(product if addend is None else product + decode(addend, kind), kind)


def compare(name, a, b):
    a, b, test = decode(a, name[-1]), decode(b, name[-1]), name[0]
    unordered = np.isnan(a) | np.isnan(b)
    if test in ("nan", "num"):
        return encode(unordered == (test == "nan"), "pred")
    return encode(np.where(unordered, test.endswith("u"), COMPARISONS[test[:2]](a, b)), "pred")


def convert(name, *operands):
    if name[:3] == ["pack", "sat", "u8"]:
        high, low, rest = (decode(x, "s32") for x in operands)
        return encode(rest << 16 | high.clip(0, 255) << 8 | low.clip(0, 255), "b32")
    wanted, numbers = name[-2], [decode(x, name[-1]) for x in reversed(operands)]
    if name[0] == "rni":
        return encode(np.where(np.isnan(numbers[0]), 0, np.rint(numbers[0])).clip(-(2**31), 2**31 - 128), wanted)
    return encode(np.stack(numbers) if wanted.endswith("x2") else numbers[0], wanted)


def permute_bytes(name, low, high, choices):
    assert name == ["b32"]
    result = np.zeros_like(low)
    for place in range(4):
        choice = choices >> 4 * place & 15
        byte = (decode(low, "b32") | high << 32) >> 8 * (choice & 7) & 255
        result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def extract_bits(name, x, start, length):
    field = x >> start & (1 << length) - 1
    return encode(field - (field >> length - 1 << length) * (name[-1][0] == "s"), name[-1])


def exp2(x):
    return np.where(x < -126, 0, np.exp2(x))


ARITHMETIC = {
    "abs": plain(np.abs),
    "add": plain(np.add),
    "and": plain(np.bitwise_and),
    "bfe": extract_bits,
    "cvt": convert,
    "div": plain(lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b),
    "ex2": plain(exp2),
    "fma": plain(lambda a, b, c: a.astype(np.float64) * b + c),
    "lg2": plain(np.log2),
    "mad": multiply,
    "max": extreme(np.maximum, np.fmax),
    "min": extreme(np.minimum, np.fmin),
    "mul": multiply,
    "neg": plain(np.negative),
    "not": plain(np.invert),
    "or": plain(np.bitwise_or),
    "prmt": permute_bytes,
    "rem": plain(np.fmod),
    "selp": lambda name, a, b, choice: np.where(choice & 1, a, b),
    "setp": compare,
    "shl": shift(np.left_shift),
    "shr": shift(np.right_shift),
    "sub": plain(np.subtract),
    "xor": plain(np.bitwise_xor),
}
