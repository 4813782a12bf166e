"""Trains Rainbow, PQN, QMIX, hindsight and curiosity on the tasks that they are for. The same command goes on.

Needs `pip install minatar minigrid gymnasium-robotics lbforaging`.
"""

import argparse
import os
from pathlib import Path

from learning import Runs, header, row

FORAGING = Path(__file__).resolve().with_name("foraging.py")
SUCCESS = "metrics.info.success=last"
GAME = "algorithm=qmix env=pettingzoo"
ENVS = {
    "CartPole": "env.id=CartPole-v1",
    "Acrobot": "env.id=Acrobot-v1",
    "Breakout": "env.id=minatar.gym:MinAtar/Breakout-v1",
    "SpaceInvaders": "env.id=minatar.gym:MinAtar/SpaceInvaders-v1",
    "BitFlip": f"env.id=rltrain_plugins.envs.bit_flip:BitFlip {SUCCESS}",
    "PointMaze": f"env.id=gymnasium_robotics:PointMaze_UMaze-v3 {SUCCESS}",
    "MountainCar": "env.id=MountainCar-v0",
    "KeyCorridor": "env.id=minigrid:MiniGrid-KeyCorridorS3R3-v0",
    "TwoStep": "env.id=rltrain_plugins.envs.two_step:TwoStep algorithm.epsilon_final=1 buffer.n_step=1",
    "Foraging": f"env.id={FORAGING}:Foraging",
}
GRID = "model=mlp algorithm.share_encoder=false algorithm.lr=1e-3"
RUNS = [
    ("CartPole", "algorithm=rainbow", 50_000),
    ("CartPole", "algorithm=pqn", 200_000),
    ("Acrobot", "algorithm=rainbow", 50_000),
    ("Acrobot", "algorithm=pqn", 200_000),
    ("Breakout", "algorithm=rainbow", 200_000),
    ("Breakout", "algorithm=pqn", 500_000),
    ("SpaceInvaders", "algorithm=rainbow", 100_000),
    ("SpaceInvaders", "algorithm=pqn", 500_000),
    ("BitFlip", "algorithm=dqn buffer=hindsight", 50_000),
    ("BitFlip", "algorithm=dqn", 50_000),
    ("PointMaze", "algorithm=sac buffer=hindsight", 30_000),
    ("PointMaze", "algorithm=sac", 30_000),
    ("MountainCar", "algorithm=pqn connector=[rnd]", 300_000),
    ("MountainCar", "algorithm=pqn", 300_000),
    ("KeyCorridor", f"{GRID} connector=[normalize_obs,rnd]", 600_000),
    ("KeyCorridor", f"{GRID} connector=[normalize_obs]", 600_000),
    ("TwoStep", GAME, 10_000),
    ("TwoStep", f"{GAME} algorithm.mixer=vdn", 10_000),
    ("Foraging", f"{GAME} model=gru model.hidden=[64] model.max_seq_len=16 model.prev_action=true", 600_000),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(ENVS), help=f"of {', '.join(ENVS)}; by default all")
    parser.add_argument("--folder", type=Path, default=Path("outputs/specialists"), help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="from 0 up; the defaults were tuned on seeds from 100")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time (default: %(default)s)")
    options = parser.parse_args()
    runs, started = Runs(options.folder.resolve(), range(options.seeds), options.jobs), {}
    for number, (env, overrides, steps) in enumerate(RUNS):
        if env in options.envs:
            command = f"{overrides} {ENVS[env]} stop.env_steps={steps}"
            started[env, f"`{overrides}`", f"{steps:,}"] = runs.start(f"{number}-{env}", command.split())
    header("Env", "Overrides", "Steps", "Each seed's result")
    try:
        for cells, each in started.items():
            key = "eval_success_mean" if SUCCESS in ENVS[cells[0]] else "eval_return_mean"
            row(*cells, ", ".join(f"{run.result()[key]:.3g}" for run in each))
    finally:
        runs.pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
