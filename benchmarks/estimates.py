"""Estimates of eight policies' values from logged steps, beside the truth and d3rlpy's FQE. It goes on if stopped."""

import argparse
import json
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import problems
import torch
from learning import CODE, FIRST_LOGGED_SEED, header, logged, number, row
from run import HERE, measure, peer_python
from scipy.stats import spearmanr

import rltrain
from rltrain.estimation.players import estimate
from rltrain.persistence.saved_run import SavedRun
from rltrain.serving import torch_file

POLICIES, EPISODES = 8, 20
STARTS = POLICIES * EPISODES
# The env, and the steps of PPO between one policy and the next.
TASKS = {
    "CartPole": ("CartPole-v1", 1024),
    "Pendulum": ("Pendulum-v1", 4096),
    "StockControl": (f"{CODE}:StockControl", 3072),
}


def make(task: str) -> gym.Env:
    return problems.StockControl() if task == "StockControl" else gym.make(TASKS[task][0])


def true_value(task: str, policy: rltrain.Policy, gamma: float) -> float:
    """From the logged episodes' starts, which is what an estimate is of."""
    envs = gym.vector.SyncVectorEnv([lambda: make(task)] * STARTS)
    (obs, _), weights, total = envs.reset(seed=FIRST_LOGGED_SEED), np.ones(STARTS), 0.0
    while weights.any():
        obs, rewards, terminated, truncated, _ = envs.step(policy.act(obs))
        total, weights = total + weights @ rewards, weights * gamma * ~(terminated | truncated)
    return total / STARTS


def prepare(task: str, folder: Path, seed: int) -> dict[str, float]:
    """Snapshots of a run, and the log of their exploring play. Returns each one's true value."""
    if not (folder / "truth.json").exists():
        env, every = TASKS[task]
        run = [f"env.id={env}", f"seed={seed}", f"stop.env_steps={POLICIES * every}", "eval.episodes=0", "threads=1"]
        run += ["callback=[keep_policy]", f"callback.keep_policy.every_steps={every}", "algorithm.noise_hold=1"]
        rltrain.train([*run, "logger=[jsonl]", "compile=false", f"hydra.run.dir='{folder}'"])
        files = sorted(folder.glob("policies/*.zip"), key=lambda file: (len(file.name), file.name))[-POLICIES:]
        players = [rltrain.load_policy(file, explore=True, seed=seed).act for file in files]
        logged(make(task), players * EPISODES, folder / "log.npz")
        gamma = SavedRun(folder).config.value("algorithm.gamma")
        truth = {str(file): true_value(task, rltrain.load_policy(file), gamma) for file in files}
        (folder / "truth.json").write_text(json.dumps(truth))
    return json.loads((folder / "truth.json").read_text())


def with_rltrain(file: str, log: Path) -> dict:
    start = time.process_time()
    metrics = estimate(SavedRun(file, [f"dataset.path='{log}'"]), with_env=False)
    return metrics | {"seconds": time.process_time() - start}


def with_d3rlpy(truth: dict[str, float], log: Path) -> list[dict]:
    if not (saved := log.with_name("d3rlpy.json")).exists():
        for file in truth:
            (module,) = SavedRun(file).modules.values()
            torch_file.export(module, Path(file).with_suffix(".pt2"))
        programs = [Path(file).with_suffix(".pt2") for file in truth]
        output = measure(
            [peer_python("d3rlpy"), HERE / "peers/d3rlpy_fqe_peer.py", log, module.gamma, *programs]
        ).output
        saved.write_text(output.splitlines()[-1])
    return json.loads(saved.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--folder", type=Path, default=Path("outputs/estimates"), help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="the estimator was tuned on seeds from 100")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    header("Task", "True values", "Estimator", "Rank correlation", "Median error", "In the interval", "CPU seconds")
    for task in options.tasks:
        truth = prepare(task, folder := options.folder.resolve() / f"{task}-{options.seed}", options.seed)
        results = {"rltrain": [with_rltrain(file, folder / "log.npz") for file in truth]}
        results |= {} if options.no_peer else {"d3rlpy": with_d3rlpy(truth, folder / "log.npz")}
        true = np.array(list(truth.values()))
        for name, each in results.items():
            values, low, high, seconds = (
                np.array([one.get(key, np.nan) for one in each])
                for key in ("estimated_value", "estimated_value_low", "estimated_value_high", "seconds")
            )
            error = np.median(abs(values - true)) / np.ptp(true)
            inside = f"{((low <= true) & (true <= high)).sum()} of {len(true)}" * (name == "rltrain")
            cells = f"{spearmanr(values, true)[0]:.2f}", f"{error:.1%}", inside, f"{seconds.mean():.1f}"
            row(task, f"{number(true.min())} to {number(true.max())}", name, *cells)


if __name__ == "__main__":
    main()
