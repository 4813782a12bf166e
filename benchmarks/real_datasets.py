"""Reads files that RLlib and d3rlpy wrote, checks counts and units, and times both sides: `real_datasets.py`.

Each library runs in its own environment. Times are the process's CPU seconds, the best of three.
"""

import ast
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

STEPS = 4_000  # of each env; the timed files hold 5 and 50 copies
COPIES = (5, 50)
ENVS = ("CartPole-v1", "Pendulum-v1")
Report = dict[str, dict[str, Any]]


def cpu_seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, timer=time.process_time, number=1, repeat=3))


class Witness(gym.Wrapper):
    """Notes what the env really got and gave."""

    seen: list[tuple[float, float, bool]] = []

    def step(self, action: Any) -> Any:
        result = super().step(action)
        self.seen.append((float(np.abs(action).sum()), float(result[1]), bool(result[2])))
        return result


def by_rllib(folder: Path) -> Report:
    """RLlib's env runner, packing and table builder, as its recorder joins them, but with no cluster."""
    # Some of these calls would start a Ray instance by themselves, and it would listen on every interface.
    os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", RAY_USAGE_STATS_ENABLED="0")
    import ray

    ray.init = lambda *_, **__: sys.exit("Ray tried to start a cluster.")

    import msgpack
    import msgpack_numpy
    import pyarrow.parquet as pq
    from ray.data._internal.arrow_block import ArrowBlockBuilder
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner
    from ray.rllib.utils.compression import unpack_if_needed
    from ray.tune import register_env

    def as_episodes(chunks: list) -> list[dict]:
        return [{"item": msgpack.packb(chunk.get_state(), default=msgpack_numpy.encode)} for chunk in chunks]

    def as_columns(chunks: list, packed: tuple[str, ...] = ("obs", "new_obs")) -> list[dict]:
        recorder = SimpleNamespace(_samples=[], output_compress_columns=packed)
        OfflineSingleAgentEnvRunner._map_episodes_to_data(recorder, chunks)
        return recorder._samples

    def table(rows: list[dict]) -> Any:
        return ArrowBlockBuilder._table_from_pydict({name: [row[name] for row in rows] for name in rows[0]})

    def read(path: Path, layout: str) -> None:
        for file in path.iterdir():
            found = pq.read_table(file)
            if layout == "episodes":
                for item in found["item"].to_pylist():
                    SingleAgentEpisode.from_state(msgpack.unpackb(item, object_hook=msgpack_numpy.decode))
            else:
                for name in ("obs", "new_obs"):
                    np.stack([unpack_if_needed(cell) for cell in found[name].to_pylist()])

    layouts = {"episodes": as_episodes, "columns": as_columns, "unpacked": partial(as_columns, packed=())}
    report: Report = {}
    for env in ENVS:
        Witness.seen.clear()
        register_env("witnessed", lambda _, env=env: Witness(gym.make(env)))
        config = PPOConfig().environment("witnessed").env_runners(num_envs_per_env_runner=2, episodes_to_numpy=False)
        runner = SingleAgentEnvRunner(config=config)
        samples = [runner.sample(num_timesteps=STEPS // 8) for _ in range(8)]  # these cut episodes between files
        chunks = [chunk for sample in samples for chunk in sample]
        truth = [len({chunk.id_ for chunk in chunks}), len(Witness.seen), *np.sum(Witness.seen, axis=0)]
        for layout, rows_of in layouts.items():
            (path := folder / f"rllib-{layout}-{env}").mkdir()
            for number, sample in enumerate(samples):
                pq.write_table(table(rows_of(sample)), path / f"{number}.parquet")
            report[path.name] = {"env": env, "truth": truth}
    ids = [chunk.id_ for chunk in chunks]
    for layout in ("episodes", "columns"):
        for copies in COPIES:
            (path := folder / f"rllib-{layout}-x{copies}").mkdir()
            for copy in range(copies):
                for chunk, id_ in zip(chunks, ids, strict=True):
                    chunk.id_ = f"{id_}{copy}"
                pq.write_table(table(layouts[layout](chunks)), path / f"{copy}.parquet")
            report[path.name] = {"env": env, "seconds": cpu_seconds(partial(read, path, layout))}
    return report


def by_d3rlpy(folder: Path) -> Report:
    import d3rlpy
    from d3rlpy.dataset import InfiniteBuffer, ReplayBuffer

    def dump(episodes: list, path: Path) -> None:
        with path.open("w+b") as file:
            ReplayBuffer(InfiniteBuffer(), episodes=episodes).dump(file)

    def read(path: Path) -> None:
        with path.open("rb") as file:
            ReplayBuffer.load(file, InfiniteBuffer())

    report: Report = {}
    for env, policy in zip(
        ENVS, (d3rlpy.algos.DiscreteRandomPolicyConfig, d3rlpy.algos.RandomPolicyConfig), strict=True
    ):
        buffer = policy().create().collect(gym.make(env), n_steps=STEPS, show_progress=False)
        steps = [buffer.transition_picker(e, t) for e in buffer.episodes for t in range(e.transition_count)]
        sums = np.sum([(np.abs(step.action).sum(), step.reward.item(), step.terminal) for step in steps], axis=0)
        dump(buffer.episodes, path := folder / f"d3rlpy-{env}.h5")
        report[path.name] = {"env": env, "truth": [len(buffer.episodes), len(steps), *sums]}
    for copies in COPIES:
        dump(list(buffer.episodes) * copies, path := folder / f"d3rlpy-x{copies}.h5")
        report[path.name] = {"env": env, "seconds": cpu_seconds(partial(read, path))}
    return report | by_pandas(folder)


def by_pandas(folder: Path) -> Report:
    """Text logs of eight envs. pandas parses them, and d3rlpy finds the episodes."""
    import pandas as pd
    from d3rlpy.dataset import MDPDataset

    def episodes(read: Callable[[Path], Any], path: Path) -> MDPDataset:
        table = read(path).sort_values("env_id", kind="stable")
        obs = np.array(table["obs"].tolist()) if "obs" in table else table.filter(like="obs_")
        return MDPDataset(
            *(np.asarray(part, np.float32) for part in (obs, table[["action"]], table["reward"], table["done"]))
        )

    report: Report = {}
    for copies in COPIES:
        rng, rows = np.random.default_rng(0), np.arange(STEPS * copies)
        obs = rng.uniform(-1, 1, (len(rows), 3))
        rest = {"env_id": rows % 8, "action": obs[:, 0], "reward": obs[:, 1], "done": rows // 8 % 100 == 99}
        wide = pd.DataFrame(rest | {f"obs_{i}": column for i, column in enumerate(obs.T)})
        tuples = pd.DataFrame(rest | {"obs": list(map(tuple, obs.tolist()))})
        wide.to_csv(folder / f"x{copies}.csv.gz", index=False)
        wide.to_json(folder / f"x{copies}.jsonl", orient="records", lines=True)
        tuples.to_csv(folder / f"x{copies}.tuples.csv", index=False)
        readers = {
            "csv.gz": pd.read_csv,
            "jsonl": partial(pd.read_json, lines=True),
            "tuples.csv": partial(pd.read_csv, converters={"obs": ast.literal_eval}),
        }
        for suffix, read in readers.items():
            path = folder / f"x{copies}.{suffix}"
            report[path.name] = {"env": "Pendulum-v1", "seconds": cpu_seconds(partial(episodes, read, path))}
    return report


def compare(folder: Path, report: Report) -> None:
    import rltrain
    from rltrain.spaces import Spaces

    for name, entry in report.items():
        env = gym.make(entry["env"])
        units = "normalized" if name.startswith("rllib") else None
        spaces = Spaces(env.observation_space, env.action_space)
        read = partial(rltrain.read_dataset, folder / name, spaces=spaces, action_units=units)
        episodes = read()
        if "seconds" in entry:
            print(f"{name}: {episodes.steps:,} steps in {cpu_seconds(read):.3f} s, the peer {entry['seconds']:.3f} s")
            continue
        effort = np.abs(episodes.columns["actions"][episodes.step_rows]).sum(dtype=float)
        found = [len(episodes), episodes.steps, effort, episodes.returns().sum(), episodes.terminated.sum()]
        np.testing.assert_allclose(found, entry["truth"], rtol=1e-5, err_msg=name)
        print(f"{name}: episodes, steps, summed |action|, reward and terminations agree: {np.round(found, 1).tolist()}")


def main() -> None:
    from run import peer_python

    with tempfile.TemporaryDirectory() as folder:
        # RLlib's recorder needs this, and does not declare it.
        install = ["-m", "pip", "install", "-q", "--no-deps", "--target", folder, "msgpack-numpy"]
        subprocess.run([peer_python("rllib"), *install], check=True)
        for library in ("rllib", "d3rlpy"):
            command = [peer_python(library), __file__, library, folder]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"PYTHONPATH": folder})
            compare(Path(folder), json.loads(Path(folder, f"{library}.json").read_text()))


def write(library: str, folder: str) -> None:
    report = {"rllib": by_rllib, "d3rlpy": by_d3rlpy}[library](Path(folder))
    Path(folder, f"{library}.json").write_text(json.dumps(report, default=float))


if __name__ == "__main__":
    write(*sys.argv[1:]) if sys.argv[1:] else main()
