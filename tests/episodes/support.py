"""Turning episodes into plain values that can be compared."""

import numpy as np


def plain(value):
    """Arrays and tuples as lists, NumPy scalars as numbers, sets as sorted lists."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, set):
        return sorted(value)
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value
