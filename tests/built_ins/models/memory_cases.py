"""Short runs with frozen weights, and the batches that they drew. This file is also a plugin, for `model=toy`."""

import gymnasium as gym
import numpy as np
import torch

import rltrain
from rltrain_plugins.models.memory import MemoryConfig, MemoryModel

MODELS = {
    "lstm": "model=lstm model.width=8",
    "gru": "model=gru model.width=8",
    "gtrxl": "model=gtrxl model.width=8 model.units=2 model.heads=2 model.head_size=4 model.memory_len=3",
}
_REPLAY = "algorithm.learning_starts=20 algorithm.replay_ratio=0.1 buffer.capacity=200 buffer.n_step=2"
FROZEN = {
    "ppo": "algorithm=ppo algorithm.lr=0 algorithm.epochs=1 algorithm.entropy_weight=0.1",
    "dqn": f"algorithm=dqn algorithm.lr=0 {_REPLAY}",
    "sac": f"algorithm=sac algorithm.actor_lr=0 algorithm.critic_lr=0 algorithm.alpha_lr=0 {_REPLAY}",
}
SMALL = (
    "model.hidden=[8] model.max_seq_len=4 algorithm.batch_size=32 runner.num_envs=3 runner.fragment_length=7 "
    "stop.env_steps=100"
)


class Noise(gym.Env):
    """Episodes of 1 to 14 steps. No observation comes twice, so each one names its step."""

    observation_space = gym.spaces.Box(-1, 1, (3,))

    def __init__(self, continuous=False):
        self.action_space = gym.spaces.Box(-1, 1, (2,)) if continuous else gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 15)
        return self.draw(), {}

    def step(self, action):
        self.left -= 1
        terminal = bool(self.np_random.integers(2))
        return self.draw(), self.np_random.normal(), not self.left and terminal, not self.left and not terminal, {}

    def draw(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)


class ToyCell(rltrain.Memory):
    """h' = h + x + 1."""

    width = state_width = 1

    def forward(self, x, past, started):
        gains = x + 1 if started is None else (x + 1) * started.unsqueeze(2)
        states = past + gains.cumsum(1)
        return states, states


class Toy(MemoryModel):
    def memory(self, width):
        return ToyCell()


@rltrain.hookimpl
def rltrain_register(register):
    register("model", "toy", Toy, MemoryConfig)


class Recording(rltrain.Callback):
    """`acted[encoder][observation]` is that encoder's output when the policy acted on that observation."""

    def on_start(self, run):
        (self.learner,) = run.learners.values()
        self.module, self.batches, self.acted = self.learner.module, [], {}
        act, algorithm = self.module.act, self.module.algorithm
        update = algorithm.update

        def recorded_act(obs, noise):
            for encoder in self.module.setup.encoders:
                self.acted.setdefault(encoder.name, {}).update(zip(names_of(obs), encoder(obs), strict=True))
            return act(obs, noise)

        def recorded_update(batch):
            self.batches.append(algorithm.with_noise(batch))
            return update(batch)

        self.module.act, algorithm.update = recorded_act, recorded_update

    def on_iteration_end(self, run):
        self.buffer_state = self.learner.buffer.state_dict()


def names_of(obs):
    """The raw observation behind each row of an encoder's output."""
    values = obs.values["obs"] if isinstance(obs.values, dict) else obs.values
    return list(map(tuple, obs.sequences.pick(values.unflatten(0, (-1, obs.sequences.length))).tolist()))


def train(directory, *overrides, **keywords):
    quiet = f"compile=false threads=1 logger=[] eval.episodes=0 hydra.run.dir={directory}"
    return rltrain.train(" ".join([quiet, *overrides]).split(), **keywords)


def record(directory, model, algorithm, *overrides, env=None):
    recording = Recording()
    env = env or (lambda: Noise(continuous=algorithm == "sac"))
    model = MODELS.get(model, f"plugins=[{__file__}] model={model}")
    train(directory, FROZEN[algorithm], model, SMALL, "normalize=false", *overrides, env=env, callbacks=[recording])
    assert recording.batches
    return recording


def outcome(module, raw):
    """Every loss, metric, gradient and priority that a batch gives."""
    batch, results = module.batches.prepare(raw), {}
    for phase in module.algorithm.step.phases:
        loss = phase.loss(batch)
        weights = [weight for optimizer in phase.optimizers for weight in optimizer.weights]
        results[phase.name] = {"loss": loss.value, "gradients": torch.autograd.grad(loss.value, weights)}
        results[phase.name] |= loss.metrics
        if loss.priority is not None:
            results[phase.name]["priority"] = module.batches.priority(loss.priority, raw)
    return results
