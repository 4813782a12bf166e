"""Plugins that are hard on a GPU."""

import numpy as np
import torch
from torch import nn

import rltrain
from rltrain_plugins.models.feedforward import MLP, MLPConfig


class Dropout(MLP):
    def hidden(self, width):
        layers = super().hidden(width)
        return layers.append(nn.Dropout(0.3))


class Shifted(rltrain.Connector):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.register_buffer("shift", torch.from_numpy(np.ones(4, np.float32)))

    def forward(self, obs):
        return obs + self.shift


@rltrain.hookimpl
def rltrain_register(register):
    register("model", "dropout", Dropout, MLPConfig)
    register("connector", "shifted", Shifted)
