"""Running statistics, as tensors that change in place."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_ROUNDING = 1e-24  # of the squared mean: a variance below that is float64's own error
_NARROW = 32  # NumPy is slow along a shorter axis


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

    def add(self, values: Tensor | np.ndarray) -> None:
        """[rows, *shape]. An axis of 1 in the shape, or one that it lacks, pools the values along it.

        Arrays are worked on by NumPy where the statistics are on the host: it takes a quarter of eager torch's time.
        """
        buffers: list[Any] = [self.count, self.mean, self.variance, self.scale]
        count, mean, variance, scale = buffers
        if isinstance(values, np.ndarray) and mean.device.type == "cpu":
            count, mean, variance, scale = (buffer.numpy() for buffer in buffers)
            wide: Any = values.astype(np.float64, order="F" if values[0].size < _NARROW else "C")
        else:
            wide = torch.as_tensor(values, device=mean.device).double()
        shape = (1,) * (wide.ndim - mean.ndim) + tuple(mean.shape)
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
        pooled = math.prod(wide.shape[axis] for axis in axes)
        count += len(wide)
        share, batch_mean = len(wide) / count, wide.sum(axes, keepdims=True) / pooled
        batch_variance = ((wide - batch_mean) ** 2).sum(axes).reshape(mean.shape) / pooled
        shift = batch_mean.reshape(mean.shape) - mean
        variance[...] = (1 - share) * (variance + share * shift**2) + share * batch_variance
        mean += share * shift
        spread = variance + self.eps
        varies = spread > _ROUNDING * mean**2 + 1e-70
        scale[...] = varies / (spread + ~varies) ** 0.5

    def prime(self, values: Tensor) -> None:
        """If there are no statistics yet, those of `values` stand in until the first `add`."""
        if not (self.count or self.eps):
            self.add(values)
            self.count.zero_()

    def standardize(self, values: Tensor, clip: float) -> Tensor:
        wide = values.dtype in (torch.float64, torch.int64)  # a timestamp, say, would lose its digits in float32
        centred = (values - self.mean).float() if wide else values.float() - self.mean.float()
        return (centred * self.scale).clamp(-clip, clip)
