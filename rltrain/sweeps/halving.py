"""Successive halving: random trials train a little, and only the best of each round go on."""

import math
import random

from rltrain.config.sweepers import HalvingConfig
from rltrain.sweeps.loop import SearchLoop


def search(loop: SearchLoop, config: HalvingConfig) -> None:
    rng = random.Random(loop.seed)
    trials = [loop.enter(number, loop.space.draw(rng)) for number in range(config.n_trials)]
    for stage in range(config.rounds):
        ranked = loop.play(trials, stage=stage, until=1 / config.factor ** (config.rounds - 1 - stage))
        if not (trials := ranked[: math.ceil(len(trials) / config.factor)]):
            break
    loop.conclude(trials[0] if trials else None)
