"""SB3 with the RL Baselines3 Zoo's settings, until a return: `sb3_zoo_peer.py PRESET SEED STEPS RETURN`."""

import json
import sys

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

WINDOW = 20  # episodes, as rltrain's metrics.window
WIDE = {"net_arch": [256, 256]}
SETTINGS = {
    "ppo_cartpole": {"env": "CartPole-v1", "envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20}
    | {"gamma": 0.98, "gae_lambda": 0.8}
    | {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left},
    "ppo_acrobot": {"env": "Acrobot-v1", "envs": 16, "normalize": True, "n_steps": 256, "n_epochs": 4}
    | {"gamma": 0.99, "gae_lambda": 0.94},
    "ppo_pendulum": {"env": "Pendulum-v1", "envs": 4, "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3}
    | {"use_sde": True, "sde_sample_freq": 4},
    "ppo_halfcheetah": {"env": "HalfCheetah-v5", "normalize": True, "n_steps": 512, "n_epochs": 20, "gamma": 0.98}
    | {"gae_lambda": 0.92, "learning_rate": 2.0633e-5, "ent_coef": 4.01762e-4, "clip_range": 0.1}
    | {"max_grad_norm": 0.8, "vf_coef": 0.58096}
    | {"policy_kwargs": WIDE | {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU}},
    "dqn_cartpole": {"env": "CartPole-v1", "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000}
    | {"learning_starts": 1000, "target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
    | {"exploration_fraction": 0.16, "exploration_final_eps": 0.04, "policy_kwargs": WIDE},
    "dqn_acrobot": {"env": "Acrobot-v1", "learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000}
    | {"learning_starts": 0, "target_update_interval": 250, "train_freq": 4, "gradient_steps": -1}
    | {"exploration_fraction": 0.12, "exploration_final_eps": 0.1, "policy_kwargs": WIDE},
    "sac_pendulum": {"env": "Pendulum-v1", "learning_rate": 1e-3},
}


class Goal(BaseCallback):
    def __init__(self, goal: float) -> None:
        super().__init__()
        self.goal, self.reached, self.returns = goal, False, []

    def _on_step(self) -> bool:
        if ended := [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]:
            self.returns += ended
            self.reached = len(self.returns) >= WINDOW and bool(np.mean(self.returns[-WINDOW:]) >= self.goal)
        return not self.reached


def main(preset: str, seed: str, steps: str, goal: str) -> None:
    settings = dict(SETTINGS[preset])
    if "policy_kwargs" not in settings and preset.startswith("ppo"):
        torch.set_num_threads(1)  # the faster for its small networks
    env = make_vec_env(settings.pop("env"), settings.pop("envs", 1), seed=int(seed))
    env = VecNormalize(env, gamma=settings["gamma"]) if settings.pop("normalize", False) else env
    algorithm, watch = getattr(stable_baselines3, preset.partition("_")[0].upper()), Goal(float(goal))
    model = algorithm("MlpPolicy", env, seed=int(seed), device="cpu", **settings).learn(int(steps), watch)
    print(json.dumps({"reached": watch.reached, "env_steps": model.num_timesteps}))


if __name__ == "__main__":
    main(*sys.argv[1:])
