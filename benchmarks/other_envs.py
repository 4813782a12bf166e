"""Trains, resumes and exports other packages' envs with only an id and a budget: `other_envs.py [ID ...]`.

Needs `pip install "shimmy[dm-control]" minigrid minatar highway-env gymnasium-robotics` beside rltrain's `onnx` extra.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

BUDGETS = {
    "shimmy:dm_control/cartpole-balance-v0": 4096,
    "minigrid:MiniGrid-Empty-5x5-v0": 4096,
    "minatar.gym:MinAtar/Breakout-v1": 4096,
    "highway_env:highway-fast-v0": 256,
    "gymnasium_robotics:PointMaze_UMaze-v3": 4096,
}


def rltrain(*arguments: object) -> None:
    command = [sys.executable, "-m", "rltrain", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"MUJOCO_GL": "disable"}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")


def main() -> None:
    for env in sys.argv[1:] or BUDGETS:
        with tempfile.TemporaryDirectory() as run:
            rltrain(f"env.id={env}", f"stop.env_steps={BUDGETS.get(env, 4096)}", f"hydra.run.dir={run}")
            first = json.loads(Path(run, "result.json").read_text())["env_steps"]
            rltrain("resume", run, f"stop.env_steps={2 * first}")
            rltrain("export", run)
            result = json.loads(Path(run, "result.json").read_text())
            assert result["env_steps"] > first and Path(run, "policy.onnx").exists()
            print(
                f"{env}: {first:,} steps, resumed to {result['env_steps']:,}, return {result['eval_return_mean']:.4g}"
            )


if __name__ == "__main__":
    main()
