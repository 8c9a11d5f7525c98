"""Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011), on NumPy arrays or traced ones.

It only adds, rotates and xors 32-bit words, which every vector unit does at full width.
"""

from __future__ import annotations

from typing import Any, TypeAlias

Words: TypeAlias = tuple[Any, Any]  # two uint32 arrays that broadcast together

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def encrypt(key: Words, counter: Words) -> Words:
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    left, right = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = left ^ (right << distance | right >> (32 - distance))
        left, right = left + schedule[group % 3], right + (schedule[(group + 1) % 3] + group)
    return left, right
