"""Orders and draws as pure functions of a seed. They use no library's generator, so no update can change them."""

import hashlib

import numpy as np

_SORTED_UP_TO = 1 << 16
_ROUNDS = 8


def key(*parts: object) -> int:
    """64 bits from whole numbers and text. Neighbouring seeds give unrelated keys."""
    return int.from_bytes(hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def mix(values: np.ndarray, key: int) -> np.ndarray:
    """SplitMix64 at these positions of the stream that starts at `key`."""
    x = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(values: np.ndarray, key: int) -> np.ndarray:
    """For each value, a number from 0 to below 1."""
    return (mix(values, key) >> np.uint64(11)) / (1 << 53)


def permutation(length: int, key: int) -> np.ndarray:
    return np.argsort(mix(np.arange(length), key), kind="stable")


def permuted(positions: np.ndarray, length: int, seed: int) -> np.ndarray:
    """What a permutation of `length` items has at these positions, without making all of it."""
    if length <= _SORTED_UP_TO:
        return permutation(length, seed)[positions]
    # A Feistel network permutes the next power of four. A value that lands outside goes through it again.
    half = np.uint64(((length - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    keys = [key(seed, round_number) for round_number in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    outside = np.arange(len(positions))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in keys:
            left, right = right, left ^ (mix(right, round_key) & mask)
        values[outside] = left << half | right
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)
