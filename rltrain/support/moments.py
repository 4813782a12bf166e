"""Running statistics, as tensors that change in place."""

import torch
from torch import Tensor, nn

_ROUNDING = 1e-24  # of the squared mean: a variance below that is float64's own error


class Moments(nn.Module):
    """The mean and variance of all values so far, merged batch by batch; Chan et al. 1979.

    `scale` is 1 / sqrt(variance + eps), and 0 for what has never varied. Any other value would have units.
    With an `eps`, which has units itself, it starts from a mean of 0 and a scale of 1.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], eps: float = 0.0) -> None:
        super().__init__()
        self.eps = eps
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("scale", torch.full(shape, float(eps > 0)))

    def add(self, values: Tensor) -> None:
        """[rows, *shape]. An axis of 1 in the shape, or one that it lacks, pools the values along it."""
        count, mean, variance = self.count, self.mean, self.variance
        shape = (1,) * (values.ndim - mean.ndim) + mean.shape
        axes = [axis for axis, size in enumerate(shape) if size == 1]
        share = len(values) / count.add_(len(values))
        values = values.double()
        batch_mean = values.mean(axes, keepdim=True)
        batch_variance = (values - batch_mean).square_().mean(axes).view_as(mean)  # `var_mean` takes five times as long
        shift = batch_mean.view_as(mean) - mean
        variance.lerp_(batch_variance + (1 - share) * shift.square(), share)
        mean.addcmul_(share, shift)
        spread = variance + self.eps
        self.scale.copy_(torch.where(spread > _ROUNDING * mean.square() + 1e-70, spread.rsqrt(), 0))

    def prime(self, values: Tensor) -> None:
        """If there are no statistics yet, those of `values` stand in until the first `add`."""
        if not (self.count or self.eps):
            self.add(values)
            self.count.zero_()

    def standardize(self, values: Tensor, clip: float) -> Tensor:
        wide = values.dtype in (torch.float64, torch.int64)  # a timestamp, say, would lose its digits in float32
        centred = (values - self.mean).float() if wide else values.float() - self.mean.float()
        return (centred * self.scale).clamp(-clip, clip)
