"""What the first learner sends to its followers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rltrain.support.pickling import Registration


@dataclass(frozen=True, kw_only=True)
class Brief:
    """All that a follower is built from. The env stays pickled until `import_path` is in place."""

    values: dict[str, Any]
    stored: dict[str, Any]
    """The policies' configs, as a checkpoint has them."""
    renewal: int
    import_path: list[str]
    directory: str
    env: bytes | None
    registered: list[Registration]


class Order(NamedTuple):
    method: str
    arguments: tuple[Any, ...] = ()


class HeldRows(NamedTuple):
    """In a follower's state, `StampedRows` without their data. A checkpoint fetches the rows that it lacks."""

    number: int
    stamps: np.ndarray
    clock: int
