import copy

import pytest
import torch
from torch import nn

from rltrain import Accelerator, AdamW, Loss, Phase, UserError
from rltrain.accelerate import FusedStep


class Momentum(nn.Module):
    """A user's own optimiser."""

    def __init__(self, parameters):
        super().__init__()
        self.weights = list(parameters)
        self.register_buffer("velocity", torch.zeros(sum(weight.numel() for weight in self.weights)))

    def step(self, gradients):
        self.velocity.mul_(0.9).add_(torch.cat([gradient.flatten() for gradient in gradients]))
        for weight, move in zip(self.weights, self.velocity.split([w.numel() for w in self.weights]), strict=True):
            weight.sub_(0.01 * move.view_as(weight))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("compile", [False, True])
def test_a_phase_takes_any_optimiser_and_each_matches_torch(compile):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))
    theirs = copy.deepcopy(ours)
    optimizers = [AdamW(ours[0].parameters(), lr=0.05, weight_decay=0.3), Momentum(ours[1].parameters())]
    phase = Phase("fit", lambda batch: Loss(ours(batch["x"]).square().mean()), optimizers)
    step = FusedStep([phase], Accelerator(compile=compile, strict=True))
    references = [
        torch.optim.AdamW(theirs[0].parameters(), lr=0.05, weight_decay=0.3),
        torch.optim.SGD(theirs[1].parameters(), lr=0.01, momentum=0.9),
    ]
    for x in torch.randn(10, 5, 3):
        step({"x": x})
        theirs.zero_grad()
        theirs(x).square().mean().backward()
        for reference in references:
            reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_torch_optimiser_is_refused_with_what_to_use():
    with pytest.raises(UserError, match=r"torch.optim.*SGD.*rltrain.Adam"):
        Phase("fit", Loss, [torch.optim.SGD(nn.Linear(1, 1).parameters())])


def test_weights_that_are_frozen_and_unfrozen_move_as_with_torch():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    ours[0].requires_grad_(False)
    theirs = copy.deepcopy(ours)
    optimizers = [AdamW(ours[:2].parameters(), lr=0.05, weight_decay=0.3), Momentum(ours[2].parameters())]
    phase = Phase("fit", lambda batch: Loss(ours(batch["x"]).square().mean()), optimizers)
    step = FusedStep([phase], Accelerator(compile=False))
    references = [
        torch.optim.AdamW(theirs[:2].parameters(), lr=0.05, weight_decay=0.3),
        torch.optim.SGD(theirs[2].parameters(), lr=0.01, momentum=0.9),
    ]
    for i, x in enumerate(torch.randn(12, 5, 3)):
        for network in (ours, theirs):
            for layer, moves in zip(network, (i >= 3, not 5 <= i < 8, i < 10), strict=True):
                layer.requires_grad_(moves)
        step({"x": x})
        theirs.zero_grad()
        theirs(x).square().mean().backward()
        for reference in references:
            reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
