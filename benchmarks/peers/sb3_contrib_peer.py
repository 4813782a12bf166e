"""sb3-contrib's RecurrentPPO with the settings of `experiment=bench/ppo_lstm`. Run it in the peer's own environment.

Usage: python sb3_contrib_peer.py ppo_lstm THREADS STEPS. The last line of the output is JSON.
"""

import argparse
import json
import statistics
import time

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env

ENVS, FRAGMENT_LENGTH = 8, 128
WARM_UP_STEPS = ENVS * FRAGMENT_LENGTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["ppo_lstm"])
    parser.add_argument("threads", type=int)
    parser.add_argument("steps", type=int)
    arguments = parser.parse_args()
    if arguments.steps <= WARM_UP_STEPS:
        parser.error(f"the first {WARM_UP_STEPS} steps are not timed, so ask for more than that")
    torch.set_num_threads(arguments.threads)
    model = RecurrentPPO(
        "MlpLstmPolicy",
        make_vec_env("CartPole-v1", ENVS, seed=0),
        n_steps=FRAGMENT_LENGTH,
        batch_size=256,
        n_epochs=4,
        learning_rate=3e-4,
        policy_kwargs={"lstm_hidden_size": 64, "enable_critic_lstm": True, "net_arch": {"pi": [64], "vf": [64]}},
        stats_window_size=20,
        seed=0,
        device="cpu",
    )
    model.learn(WARM_UP_STEPS)
    start = time.perf_counter()
    model.learn(arguments.steps - WARM_UP_STEPS, reset_num_timesteps=False)
    rate = (model.num_timesteps - WARM_UP_STEPS) / (time.perf_counter() - start)
    print(json.dumps({"rate": rate, "return": statistics.fmean(episode["r"] for episode in model.ep_info_buffer)}))


if __name__ == "__main__":
    main()
