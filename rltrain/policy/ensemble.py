"""Several networks of one shape, such as twin critics."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from rltrain.policy.networks import Head

_ACTIVATIONS = (nn.Identity, nn.Tanh, nn.ReLU, nn.ELU, nn.SiLU, nn.GELU)
_STACKABLE = {kind.forward for kind in (Head, nn.Sequential, nn.Linear, nn.LayerNorm, *_ACTIVATIONS)}


class Ensemble(nn.Module):
    """From [..., inputs] to [members, ..., outputs].

    Plain MLPs merge into one network of batched products. On a CPU each core then keeps to its own member, and no
    weights or activations travel between cores. Other networks run one after the other.
    """

    def __init__(self, networks: Iterable[nn.Module]) -> None:
        super().__init__()
        members = list(networks)
        self.count = len(members)
        self.merged = self.count > 1 and _is_plain(members[0])
        self.members = nn.ModuleList([_merge(members)] if self.merged else members)

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.merged:
            return torch.stack([member(inputs) for member in self.members])
        rows = inputs.flatten(0, -2).expand(self.count, -1, -1)
        return self.members[0](rows).unflatten(1, inputs.shape[:-1])


def _is_plain(network: nn.Module) -> bool:
    """Linear layers and weightless ones alone, with no hooks and no shared, frozen or derived weights."""
    if any(isinstance(layer, nn.LayerNorm) and layer.elementwise_affine for layer in network.modules()):
        return False
    weights = list(network.named_parameters(remove_duplicate=False))
    return len(weights) == sum(weight.requires_grad for weight in network.parameters()) and all(
        type(layer).forward in _STACKABLE and not (layer._forward_hooks or layer._forward_pre_hooks)
        for layer in network.modules()
    )


def _merge(members: Sequence[nn.Module]) -> nn.Module:
    if isinstance(members[0], nn.Linear):
        return _Linears(members)
    for name, _ in list(members[0].named_children()):
        setattr(members[0], name, _merge([member.get_submodule(name) for member in members]))
    return members[0]


class _Linears(nn.Module):
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        weights, _ = torch.func.stack_module_state(list(layers))
        self.weight = nn.Parameter(weights["weight"].mT.contiguous())  # [members, inputs, outputs]
        self.bias = nn.Parameter(weights["bias"].unsqueeze(1)) if "bias" in weights else None

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.bmm(self.weight) if self.bias is None else self.bias.baddbmm(inputs, self.weight)
