"""Microseconds to act, evaluate, load a policy and write a checkpoint: `serving.py rltrain|sb3`."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

STEPS = 50_000  # in the replay buffer
KEPT = contextlib.ExitStack()
OBS = np.float32([1, 0, 0.5])


def in_a_process(code: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-c", code], check=True)


def rltrain_checkpoint(overrides: list[str]) -> Callable[[], object]:
    """The run's parts, held open. Each checkpoint goes to a new folder, so it shares no rows with an earlier one."""
    from rltrain.config import compose, typed
    from rltrain.persistence.checkpoints import Checkpoints
    from rltrain.training.assembly import assemble
    from rltrain.training.driver import drive
    from rltrain.training.saver import Saver
    from rltrain.training.session import Session

    composed = compose.compose(overrides)
    config, folder = typed.from_composed(composed), Path(composed.hydra.run.dir)
    folder.mkdir()
    parts = assemble(config, KEPT)

    class Scattered(Checkpoints):
        def save(self, state: dict, *, iteration: int) -> None:
            Checkpoints(Path(tempfile.mkdtemp(dir=folder)), keep=1).save(state, iteration=iteration)

    saver = Saver(config.checkpoint, folder, parts.roster, Scattered(folder, keep=1), {})
    session = Session(parts, folder, {}, saver, {})
    session.open(None, KEPT)
    session.start()
    drive(parts.runner, parts.learners, session)
    return session.save


def rltrain_operations(folder: str) -> dict[str, Callable[[], object]]:
    import rltrain
    from rltrain.persistence.saved_run import SavedRun
    from rltrain.sampling.evaluation import Evaluator

    quiet = ["env.id=Pendulum-v1", "logger=[]", "eval.episodes=0", "compile=false", "device=cpu", "threads=1"]
    quiet += ["model.layer_norm=false", "model.activation=tanh"]  # as SB3's
    replaying = ["algorithm=sac", "runner.num_envs=10", "runner.fragment_length=100", f"stop.env_steps={STEPS}"]
    replaying.append(f"algorithm.learning_starts={STEPS - 1}")
    replaying += ["model.hidden=[256,256]", "model.activation=relu", "buffer.n_step=1"]
    run_dir = rltrain.train(
        [*(line for line in quiet if line != "compile=false"), "stop.env_steps=1", f"hydra.run.dir={folder}/ppo"]
    ).run_dir
    policy, saved = rltrain.load_policy(run_dir), SavedRun(run_dir, ["eval.episodes=50"])
    compiled = rltrain.load_policy(run_dir, compile=True)
    evaluator = Evaluator(
        saved.config, saved.env_source(), saved.modules, saved.lineup, scored=saved.trained, horizon=None
    )
    return {
        "checkpoint_ppo": rltrain_checkpoint([*quiet, "stop.env_steps=1", f"hydra.run.dir={folder}/saved"]),
        "checkpoint_sac": rltrain_checkpoint([*quiet, *replaying, f"hydra.run.dir={folder}/sac"]),
        "act": lambda: policy.act(OBS),
        "act_compiled": lambda: compiled.act(OBS),
        "evaluate_50_episodes": evaluator.evaluate,
        "load": lambda: rltrain.load_policy(run_dir),
        "load_in_a_new_process": in_a_process(f"import rltrain; rltrain.load_policy({str(run_dir)!r})"),
    }


def durably(save: Callable[[str], object], path: str) -> None:
    """As rltrain does, so that the file outlasts a crash."""
    save(path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def sb3_operations(folder: str) -> dict[str, Callable[[], object]]:
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    envs = make_vec_env("Pendulum-v1", 10)
    model = PPO("MlpPolicy", envs, device="cpu")
    trained = PPO("MlpPolicy", envs, n_steps=64, device="cpu").learn(1)
    model.save(Path(folder, "ppo"))
    sac = SAC("MlpPolicy", envs, buffer_size=STEPS, learning_starts=STEPS - 1, device="cpu").learn(STEPS)
    return {
        "checkpoint_ppo": lambda: durably(trained.save, f"{folder}/saved.zip"),
        "checkpoint_sac": lambda: (
            durably(sac.save, f"{folder}/sac.zip"),
            durably(sac.save_replay_buffer, f"{folder}/replay.pkl"),
        ),
        "act": lambda: model.predict(OBS, deterministic=True),
        "act_compiled": lambda: model.predict(OBS, deterministic=True),
        "evaluate_50_episodes": lambda: evaluate_policy(model, envs, 50),
        "load": lambda: PPO.load(Path(folder, "ppo"), device="cpu"),
        "load_in_a_new_process": in_a_process(f"from stable_baselines3 import PPO; PPO.load({f'{folder}/ppo'!r})"),
    }


def main(library: str) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, KEPT:
        operations = {"rltrain": rltrain_operations, "sb3": sb3_operations}[library](folder)
        counts = {name: 1000 if name.startswith("act") else 1 for name in operations}
        print(
            json.dumps(
                {name: min(timeit.repeat(operations[name], number=n, repeat=3)) / n * 1e6 for name, n in counts.items()}
            )
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
