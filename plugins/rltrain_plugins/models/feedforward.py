"""Models without memory."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from rltrain import Model, UserError, setting
from rltrain.spaces import Flatten, has_channels_last, has_image, holds_bytes, is_image, space_tree
from rltrain.trees import Tree, leaves, leaves_like

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}


@dataclass(kw_only=True)
class MLPConfig:
    hidden: list[int] = setting([64, 64], "Widths of the hidden layers", at_least=1, at_most=32_768)
    activation: str = setting("tanh", "Of the hidden layers", choices=tuple(ACTIVATIONS))
    init: str = setting("uniform", "Initial weights", choices=("uniform", "orthogonal"))
    layer_norm: bool = setting(False, "Normalise each hidden layer")
    norm_gains: bool = setting(False, "Give each layer norm a learned gain and bias")


@dataclass(kw_only=True)
class CNNConfig(MLPConfig):
    channels: list[int] = setting([32, 64, 64], "Of the convolutions, for images", at_least=1, at_most=4096)
    image_features: int = setting(512, "Width of the layer after the convolutions", at_least=1, at_most=32_768)
    image_norm: bool = setting(False, "Normalise the channels of each convolution, and the layer after them")


class Layers(nn.Sequential):
    def __init__(self, layers: Iterable[nn.Module], width: int, init: str) -> None:
        super().__init__(*layers)
        self.width = width
        for layer in self if init == "orthogonal" else ():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)


class MLP(Model):
    """Flattens every observation."""

    def __init__(self, config: MLPConfig) -> None:
        self.config: Any = config

    def features(self, space: Space) -> nn.Module:
        return Flatten(space)

    def hidden(self, width: int) -> nn.Module:
        widths = [width, *self.config.hidden]
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise(widths):
            layers.append(nn.Linear(inputs, outputs))
            layers += (
                [nn.LayerNorm(outputs, elementwise_affine=self.config.norm_gains)] if self.config.layer_norm else []
            )
            layers.append(ACTIVATIONS[self.config.activation]())
        return Layers(layers, widths[-1], self.config.init)


class Auto(MLP):
    """The CNN where the observation holds an image, and the MLP elsewhere."""

    def features(self, space: Space) -> nn.Module:
        return _ImagesAndVectors(space, self.config) if has_image(space) else Flatten(space)


class CNN(Auto):
    """Convolves the images in an observation, and flattens the rest."""

    def features(self, space: Space) -> nn.Module:
        if not has_image(space):
            raise UserError(f"model=cnn needs an image of 5x5 or more, but the observation is {space}. Use model=mlp.")
        return super().features(space)


class _ImagesAndVectors(nn.Module):
    def __init__(self, space: Space, config: CNNConfig) -> None:
        super().__init__()
        self.structure = space_tree(space)
        parts: list[Any] = [
            _Image(leaf, config) if is_image(leaf) else Flatten(leaf) for leaf in leaves(self.structure)
        ]
        self.parts = nn.ModuleList(parts)
        self.width = sum(part.width for part in parts)

    def forward(self, values: Tree) -> Tensor:
        in_order = leaves_like(self.structure, values)
        return torch.cat([part(value) for part, value in zip(self.parts, in_order, strict=True)], dim=1)


class _ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class _Image(nn.Module):
    """The network of Mnih et al. 2015 from 36 pixels up, and 3x3 kernels for smaller grids."""

    def __init__(self, space: Box, config: CNNConfig) -> None:
        super().__init__()
        self.channels_last = has_channels_last(space)
        self.size = space.shape[-3:-1] if self.channels_last else space.shape[-2:]
        self.scale = 1 / 255 if holds_bytes(space) else 1.0
        channels, (height, width) = math.prod(space.shape) // math.prod(self.size), self.size
        shapes = [(8, 4), (4, 2)] if min(self.size) >= 36 else [(3, 2)] if min(self.size) >= 16 else []
        layers: list[nn.Module] = []

        def norm(width: int) -> list[nn.Module]:
            return [_ChannelNorm(width, elementwise_affine=config.norm_gains)] if config.image_norm else []

        for outputs, (kernel, stride) in zip(
            config.channels, itertools.chain(shapes, itertools.repeat((3, 1))), strict=False
        ):
            padding = int(min(height, width) < kernel)
            layers += [nn.Conv2d(channels, outputs, kernel, stride, padding), *norm(outputs), nn.ReLU()]
            channels, (height, width) = (
                outputs,
                ((side + 2 * padding - kernel) // stride + 1 for side in (height, width)),
            )
        layers += [nn.Flatten(), nn.Linear(channels * height * width, config.image_features)]
        layers += [*norm(config.image_features), nn.ReLU()]
        self.layers = Layers(layers, config.image_features, config.init)
        self.width = config.image_features

    def forward(self, images: Tensor) -> Tensor:
        images = images.movedim(-1, -3) if self.channels_last else images
        # Stacked frames become channels. oneDNN and cuDNN are fastest with the channels innermost.
        images = images.reshape(len(images), -1, *self.size).contiguous(memory_format=torch.channels_last)
        return self.layers(images.float() * self.scale)
