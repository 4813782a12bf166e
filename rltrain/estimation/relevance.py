"""How much each logged step bears on a policy's value: how often the policy would be at a step like it.

A fit that weighs all steps alike errs most where the policy goes and the data is thin, and its backups can diverge.
"""

import torch
from torch import Tensor

from rltrain.estimation.fitted_q import Transitions

_NEIGHBOURS, _VISITS = 8, 30_000
_EVEN_SHARE = 0.1  # of the weight, since the walk only resembles the policy's


def relevance(steps: Transitions) -> tuple[Tensor, float]:
    """Each step's weight, and the discounted length of the policy's episodes.

    Walkers go from each step's outcome to one of the logged steps that are nearest to what the policy does there.
    """
    low, middle, high = steps.pairs[:: 1 + len(steps.pairs) // 4000].quantile(torch.tensor([0.25, 0.5, 0.75]), 0)
    scale = torch.where(high - low > 0.03, (high - low) / 1.35, 1)
    known, onward, firsts = (((x - middle) / scale).asinh() for x in (steps.pairs, steps.next_pairs, steps.firsts))
    offsets, count = -known.square().sum(1) / 2, min(_NEIGHBOURS, len(known))

    def nearest(asked: Tensor) -> Tensor:
        # The jitter shares the visits among steps that are equal, as in a gridworld.
        closeness = (offsets + 1e-3 * torch.rand_like(offsets)).addmm
        return torch.cat([closeness(part, known.T).topk(count, sorted=False).indices for part in asked.split(256)])

    horizon, gamma = int(steps.horizons.max()), steps.discounts.max().item()
    walkers = min(4000, max(50, int(_VISITS * max(1 - gamma, 1 / horizon))))
    choices = nearest(firsts[torch.randint(len(firsts), (walkers,))])
    visits, following = torch.zeros(len(known)), torch.full((len(known), count), -1)
    for _ in range(horizon):
        visits.index_add_(0, choices.flatten(), torch.ones(choices.numel()))
        rows = choices[torch.arange(len(choices)), torch.randint(count, (len(choices),))]
        if not len(rows := rows[torch.rand(len(rows)) < steps.discounts[rows]]):
            break
        if len(new := rows[following[rows, 0] < 0].unique()):
            following[new] = nearest(onward[new])
        choices = following[rows]
    return (1 - _EVEN_SHARE) * visits / visits.mean() + _EVEN_SHARE, visits.sum().item() / (count * walkers)
