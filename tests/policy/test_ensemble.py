import copy

import pytest
import torch
from torch import nn

from rltrain import Ensemble


class Gated(nn.Linear):
    def forward(self, x):
        return super().forward(x) * x.sum(-1, keepdim=True).sigmoid()


SHARED = nn.ReLU()
NETWORKS = {
    "mlp": (True, lambda: nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Sequential(nn.Linear(5, 2, bias=False)))),
    "one activation twice": (True, lambda: nn.Sequential(nn.Linear(3, 3), SHARED, nn.Linear(3, 2), SHARED)),
    "one layer twice": (False, lambda: nn.Sequential(*[nn.Linear(3, 3)] * 2)),
    "frozen": (False, lambda: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2).requires_grad_(False))),
    "layer norm": (False, lambda: nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5))),
    "own forward": (False, lambda: Gated(3, 2)),
    "spectral norm": (False, lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)).eval()),
    "hook": (False, lambda: (layer := nn.Linear(3, 2), layer.register_forward_hook(lambda *call: -call[2]))[0]),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("rows", [(4,), (6, 4)])
def test_an_ensemble_learns_as_its_members_would_alone(name, rows):
    torch.manual_seed(0)
    merges, make = NETWORKS[name]
    members, inputs = nn.ModuleList(make() for _ in range(3)), torch.randn(*rows, 3)
    ensemble = Ensemble(copy.deepcopy(members))
    assert ensemble.merged == merges
    optimizer = torch.optim.SGD([*members.parameters(), *ensemble.parameters()], lr=0.1)
    for _ in range(3):
        alone, together = torch.stack([member(inputs) for member in members]), ensemble(inputs)
        torch.testing.assert_close(together, alone)
        (alone.sin().mean() + together.sin().mean()).backward()
        optimizer.step()
