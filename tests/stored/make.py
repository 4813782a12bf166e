"""Stores what a release writes, with how it then acts and resumes, and its manual's programs.

Run it with that release installed: `python tests/stored/make.py CHECKOUT_OF_THE_RELEASE tests/stored/NAME.tar.xz`.
"""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import rltrain

QUIET = "compile=false threads=1 device=cpu logger=[jsonl] eval.episodes=2 metrics.every_steps=20 checkpoint.keep=1"
PPO = "model.hidden=[8] runner.num_envs=4 runner.fragment_length=16 algorithm.batch_size=32 stop.env_steps=384"
REPLAY = "model.hidden=[8] runner.fragment_length=10 algorithm.batch_size=16 algorithm.learning_starts=15"
OFFLINE = "model.hidden=[8] algorithm.batch_size=16 runner.pace=5 stop.updates=25 dataset.path=recording"
RUNS = {
    "ppo": f"{PPO} env.id=Pendulum-v1 connector=[normalize_obs,frame_stack,normalize_reward]",
    "dqn": f"{REPLAY} algorithm=dqn buffer=prioritized algorithm.dueling=true algorithm.target_every=7",
    "dqn_scaled_rewards": f"{REPLAY} algorithm=dqn buffer.n_step=1 connector=[normalize_reward]",
    "sac": f"{REPLAY} algorithm=sac env.id=Pendulum-v1 model.layer_norm=true",
    "td3": f"{REPLAY} algorithm=td3 env.id=Pendulum-v1 buffer=combined buffer.capacity=60 connector=[unit_range]",
    "lstm": f"{PPO} model=lstm model.width=4 model.max_seq_len=4 model.prev_action=true",
    "multi_agent": f"{PPO} env=pettingzoo env.id=mpe2:mpe/simple_speaker_listener-v4 policies.walk.agents=[listener_*] "
    "policies.talk.agents=[speaker_*] policies.talk.algorithm=dqn "
    "policies.talk.overrides=['model.hidden=[4]','algorithm.learning_starts=100']",
    **{name: f"{OFFLINE} algorithm={name} env.id=Pendulum-v1" for name in ("cql", "iql", "bc")},
}
SWEEP = f"-m seed=0,1 {PPO} algorithm.lr_schedule=constant"
LONGER = "stop.env_steps=512"


def overrides(name):
    return f"{QUIET} {RUNS[name]}".split() + ["stop.env_steps=60"] * RUNS[name].startswith(REPLAY)


class StopHalfWay(rltrain.Callback):
    def on_iteration_end(self, run):
        if run.iterations == 3:
            signal.raise_signal(signal.SIGINT)


def command(*arguments):
    subprocess.run([sys.executable, "-m", "rltrain", *map(str, arguments)], check=True)


def actions(run):
    """Each agent's answers to one series of observations."""
    policy, answers = rltrain.load_policy(run), {}
    for agent, name in policy.policy_of.items():
        shape = policy.modules[name].spaces.observation.shape
        series = np.sin(np.arange(12 * np.prod(shape)) ** 2).reshape(12, *shape)
        answers[str(agent)] = np.ravel([policy.act(obs, agent=agent) for obs in series]).tolist()
    return answers


def outcome(run):
    """The rows of metrics without their timings, and the weights."""
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    modules = rltrain.load_policy(run).modules.values()
    return {
        "rows": [{name: value for name, value in row.items() if not name.endswith("seconds")} for row in rows],
        "weights": [value for m in modules for weight in m.parameters() for value in weight.flatten().tolist()],
    }


def store_runs():
    expected = {}
    for name in RUNS:
        with contextlib.suppress(KeyboardInterrupt):
            rltrain.train([*overrides(name), f"hydra.run.dir={name}"], callbacks=[StopHalfWay()])
        with tempfile.TemporaryDirectory() as scratch:
            resumed = rltrain.resume(shutil.copytree(name, Path(scratch, name))).run_dir
            expected[name] = {"actions": actions(name), "resumed": outcome(resumed)}
        if name == "sac":
            command("record", name, "--episodes=2", "--explore", "--output=recording", "eval.horizon=30")
            expected["recording"] = [episode.get_return() for episode in rltrain.read_dataset("recording")]
    command(*SWEEP.split(), *QUIET.split(), "hydra.sweep.dir=sweep")
    shutil.copytree("sweep", "longer")
    command("resume", "longer", LONGER)
    expected["sweep"] = [{"actions": actions(f"sweep/{n}"), "resumed": outcome(f"longer/{n}")} for n in range(2)]
    shutil.rmtree("longer")
    Path("expected.json").write_text(json.dumps(expected))


def store_manual(checkout):
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    programs = {page.stem: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in pages}
    Path("manual.json").write_text(json.dumps({page: blocks for page, blocks in programs.items() if blocks}))
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(checkout / "plugins/rltrain-td3/src/rltrain_td3", "package/rltrain_td3", ignore=skipped)


if __name__ == "__main__":
    checkout, target = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        store_runs()
        store_manual(checkout)
        # Where they were made is no part of the test, and the tests unpack them elsewhere.
        for path in (*Path().rglob("*.yaml"), *Path().rglob("*.json")):
            path.unlink() if path.name == "multirun.yaml" else path.write_text(
                path.read_text().replace(folder, "/gone")
            )
        with tarfile.open(target, "w:xz") as archive:
            archive.add(".", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False))
