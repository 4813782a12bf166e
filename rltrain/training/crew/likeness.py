"""Keeps the learners' policies alike in all that their shared gradients do not reach."""

import dataclasses
import logging
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.accelerate.peers import Peers
from rltrain.policy.module import PolicyModule

_PLAIN = (bool, int, float, str, type(None))


class Likeness:
    def __init__(self, policies: Mapping[str, PolicyModule], peers: Peers, *, watched: bool) -> None:
        """Only in a `watched` run does other code reach the first learner's policies between iterations."""
        self._policies, self._peers, self._watched = policies, peers, watched
        self._roots: dict[str, nn.Module] = dict(policies)
        for name, module in policies.items():
            optimizers = [each for step in module.setup.steps for phase in step.phases for each in phase.optimizers]
            self._roots |= {f"{name} {i}": each for i, each in enumerate(optimizers) if isinstance(each, nn.Module)}
        self._agreed: dict[str, int] = {}
        self._values = self._plain_values()
        self._warned = False

    def digests(self) -> dict[str, int]:
        return {name: zlib.crc32(_bytes(tensor)) for name, tensor in self._tensors().items()}

    def settle(self, digests: Sequence[Mapping[str, int]]) -> None:
        """Average what differs after an iteration, such as batch norm's running statistics."""
        first, *others = digests
        unlike = [name for name in first if any(other[name] != first[name] for other in others)]
        self._agreed, self._values = dict(first), self._plain_values()
        if not unlike:
            return
        tensors = self._tensors()
        if moved := [name for name in unlike if isinstance(tensors[name], nn.Parameter)]:
            self._warn(moved[0])
        floats = [tensors[name].detach() for name in unlike if tensors[name].is_floating_point()]
        if floats:
            means = self._peers.mean(torch.cat([tensor.cpu().double().flatten() for tensor in floats]))
            for tensor, mean in zip(floats, means.split([tensor.numel() for tensor in floats]), strict=True):
                tensor.copy_(mean.view_as(tensor))
        for name in unlike:  # whole numbers become the first learner's, with the next news
            self._agreed[name] = zlib.crc32(_bytes(tensors[name])) if tensors[name].is_floating_point() else -1

    def news(self) -> dict[str, Any]:
        """What schedules and callbacks have done to the first learner's policies since they were settled."""
        news: dict[str, Any] = {"hyperparameters": {n: m.hyperparameters.values for n, m in self._policies.items()}}
        if self._watched or -1 in self._agreed.values():
            tensors = {name: _bytes(tensor) for name, tensor in self._tensors().items()}
            news["tensors"] = {n: data for n, data in tensors.items() if zlib.crc32(data) != self._agreed.get(n)}
        if self._watched:
            news["modes"] = {name: module.modes.state_dict() for name, module in self._policies.items()}
            news["values"] = {k: v for k, v in self._plain_values().items() if self._values.get(k, ...) != v}
        return news

    def take(self, news: Mapping[str, Any]) -> None:
        for name, values in news["hyperparameters"].items():
            self._policies[name].hyperparameters.set_extra_state({"values": values, "scheduled": []})
        tensors = self._tensors() if news.get("tensors") else {}
        for name, data in news.get("tensors", {}).items():
            tensor = tensors[name].detach()
            tensor.copy_(torch.from_numpy(data).view(tensor.dtype).view_as(tensor))
        for name, state in news.get("modes", {}).items():
            self._policies[name].modes.load_state_dict(state)
        holders = self._holders() if news.get("values") else {}
        for (holder, name), value in news.get("values", {}).items():
            setattr(holders[holder], name, value)

    def _tensors(self) -> dict[str, Tensor]:
        return {
            f"{root}: {name}": tensor
            for root, module in self._roots.items()
            for name, tensor in (*module.named_parameters(), *module.named_buffers())
            if tensor.numel() and not name.startswith("hyperparameters.")
        }

    def _holders(self) -> dict[str, Any]:
        layers = {f"{r}: {n}": layer for r, module in self._roots.items() for n, layer in module.named_modules()}
        configs = {f"{name}.config": vars(layer).get("config") for name, layer in layers.items()}
        return layers | {name: config for name, config in configs.items() if dataclasses.is_dataclass(config)}

    def _plain_values(self) -> dict[tuple[str, str], Any]:
        return {
            (key, name): value
            for key, holder in (self._holders() if self._watched else {}).items()
            for name, value in getattr(holder, "__dict__", {}).items()
            if isinstance(value, _PLAIN) and name != "training"
        }

    def _warn(self, name: str) -> None:
        if not self._warned and not self._peers.rank:
            logging.getLogger("rltrain").warning(
                "The learners' weights differ after an iteration (%s), so they are averaged after each. Only a step "
                "from setup.fuse that is called in `update` shares its gradients, and unlike processors round apart.",
                name,
            )
        self._warned = True


def _bytes(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
