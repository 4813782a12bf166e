"""Policies' weights, statistics and hyperparameters on their way to the workers."""

import pickle
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rltrain import PolicyModule, acting_parameters, pickling

_EXTRA = "_extra_state"  # how torch names the entries of a state dict that need not be tensors


class Weights:
    """Each version is encoded and shared once, however many workers take it."""

    def __init__(self, policies: Mapping[str, PolicyModule], share: Callable[[bytes], Any]) -> None:
        self._policies, self._share = policies, share
        self._unused = {name: _unused_in_acting(module) for name, module in policies.items()}
        self.version = self.shared_bytes = 0
        self._entries: dict[tuple[str, str], bytes] = {}
        self._changed: dict[tuple[str, str], bytes] = {}
        self._shared: dict[bool, Any] = {}
        self.lock = threading.Lock()
        """While it is held, the version stays as it is."""

    def update(self) -> None:
        entries = {
            (name, key): value
            for name, module in self._policies.items()
            for key, value in _encoded(module, self._unused[name]).items()
        }
        changed = {key: value for key, value in entries.items() if value != self._entries.get(key)}
        with self.lock:
            self._entries, self._changed, self._shared = entries, changed, {}
            self.version += 1

    def since(self, version: int) -> Any:
        """What brings a worker from that version to the newest. One that is a single sync behind gets the changes."""
        if version == self.version:
            return None
        whole = version == 0 or version < self.version - 1
        if whole not in self._shared:
            message = pickle.dumps(self._entries if whole else self._changed)
            self.shared_bytes += len(message)
            self._shared[whole] = self._share(message)
        return self._shared[whole]


def _unused_in_acting(module: PolicyModule) -> set[int]:
    """The ids of parameters, such as SAC's critics."""
    return set(map(id, module.parameters())) - set(map(id, acting_parameters(module)))


def _encoded(module: PolicyModule, skipped: set[int]) -> dict[str, bytes]:
    entries, seen = {}, set(skipped)
    for key, value in module.state_dict(keep_vars=True).items():
        if key.endswith(_EXTRA):
            entries[key] = pickling.dumps(value)
        elif id(value) not in seen:  # an encoder that actor and critic share has two names
            seen.add(id(value))
            # Arrays pickle many times faster than tensors, but NumPy has no bfloat16.
            array = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
            entries[key] = pickle.dumps(array, protocol=5)
    return entries


def load_weights(policies: Mapping[str, PolicyModule], message: bytes) -> None:
    states: dict[str, dict[str, Any]] = {}
    for (name, key), encoded in pickle.loads(message).items():
        value = pickle.loads(encoded)
        states.setdefault(name, {})[key] = value if key.endswith(_EXTRA) else torch.from_numpy(value)
    for name, state in states.items():
        policies[name].load_state_dict(state, strict=False)
