"""Microseconds to act, evaluate and load a policy: `serving.py rltrain|sb3`."""

import json
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

OBS = np.float32([1, 0, 0.5])


def in_a_process(code: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-c", code], check=True)


def rltrain_operations(folder: str) -> dict[str, Callable[[], object]]:
    import rltrain
    from rltrain.evaluation import Evaluator
    from rltrain.saved_run import SavedRun

    quiet = ["env.id=Pendulum-v1", "logger=[]", "eval.episodes=0", "compile=false", "device=cpu", "threads=1"]
    run_dir = rltrain.train([*quiet, "stop.env_steps=1", f"hydra.run.dir={folder}/ppo"]).run_dir
    policy, saved = rltrain.load_policy(run_dir), SavedRun(run_dir, ["eval.episodes=50"])
    compiled = rltrain.load_policy(run_dir, compile=True)
    evaluator = Evaluator(
        saved.config, saved.env_source(), saved.modules, saved.lineup, scored=saved.trained, horizon=None
    )
    return {
        "act": lambda: policy.act(OBS),
        "act_compiled": lambda: compiled.act(OBS),
        "evaluate_50_episodes": evaluator.evaluate,
        "load": lambda: rltrain.load_policy(run_dir),
        "load_in_a_new_process": in_a_process(f"import rltrain; rltrain.load_policy({str(run_dir)!r})"),
    }


def sb3_operations(folder: str) -> dict[str, Callable[[], object]]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    envs = make_vec_env("Pendulum-v1", 10)
    model = PPO("MlpPolicy", envs, device="cpu")
    model.save(Path(folder, "ppo"))
    return {
        "act": lambda: model.predict(OBS, deterministic=True),
        "act_compiled": lambda: model.predict(OBS, deterministic=True),
        "evaluate_50_episodes": lambda: evaluate_policy(model, envs, 50),
        "load": lambda: PPO.load(Path(folder, "ppo"), device="cpu"),
        "load_in_a_new_process": in_a_process(f"from stable_baselines3 import PPO; PPO.load({f'{folder}/ppo'!r})"),
    }


def main(library: str) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        operations = {"rltrain": rltrain_operations, "sb3": sb3_operations}[library](folder)
        counts = {name: 1000 if name.startswith("act") else 1 for name in operations}
        print(
            json.dumps(
                {name: min(timeit.repeat(operations[name], number=n, repeat=3)) / n * 1e6 for name, n in counts.items()}
            )
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
