"""SBX until an evaluation's return: `sbx_race_peer.py ALGORITHM ENV SEED RETURN STEPS EVERY EPISODES SECONDS`."""

import json
import sys
import time

import sbx
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

# Its defaults, with the RL Baselines3 Zoo's warm-up. Eight updates in one call are faster than one at a time.
WARM_UP = {"SAC": 10_000, "TQC": 10_000, "CrossQ": 5000}
PACE = {"train_freq": 8, "gradient_steps": 8}


def main(algorithm: str, env: str, *numbers: str) -> None:
    seed, goal, steps, every, episodes = map(int, numbers[:-1])
    deadline, best = time.perf_counter() + float(numbers[-1]), 0.0
    model = getattr(sbx, algorithm)("MlpPolicy", env, seed=seed, learning_starts=WARM_UP[algorithm], **PACE)
    tests = make_vec_env(env, episodes, seed=1000 + seed)
    while best < goal and model.num_timesteps < steps and time.perf_counter() < deadline:
        model.learn(every, lambda *_: time.perf_counter() < deadline, reset_num_timesteps=False)
        best = max(best, float(evaluate_policy(model, tests, episodes)[0]))
    print(json.dumps({"steps": model.num_timesteps, "best": best}))


if __name__ == "__main__":
    main(*sys.argv[1:])
