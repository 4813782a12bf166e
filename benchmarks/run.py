"""Runs rltrain beside its peers, one after the other, and prints the table. Run nothing else meanwhile."""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from workloads import MAIN, OPERATIONS, REQUIREMENTS, WIDE, WORKLOADS, Peer

HERE = Path(__file__).resolve().parent
PEERS_HOME = platformdirs.user_cache_path("rltrain-peers")


@dataclass
class Measurement:
    seconds: float
    megabytes: float
    output: str
    rate: float = 0.0
    episode_return: float | None = None


def peer_python(environment: str) -> Path:
    folder, wanted = PEERS_HOME / environment, "\n".join(REQUIREMENTS[environment])
    if not (folder / "installed").exists() or (folder / "installed").read_text() != wanted:
        print(f"Installing {environment} into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True, symlinks=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *wanted.split()], check=True)
        (folder / "installed").write_text(wanted)
    return folder / "bin/python"


def measure(command: list, *, cores: int | None = None, **environment: str) -> Measurement:
    """The whole process: its time, and the peak memory of it or of its largest child."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=errors,
            cwd=HERE.parent,
            env=os.environ | environment,
            preexec_fn=lambda: os.sched_setaffinity(0, allowed),  # the one limit that JAX obeys too
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        output.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{' '.join(process.args)} failed:\n{errors.read()}")
        return Measurement(seconds, usage.ru_maxrss / 1024, output.read())


def run_rltrain(name: str, overrides: list[str], cache: str) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        steps, counter = WORKLOADS[name].steps, "updates" if name == "cql" else "env_steps"
        shape, like = WORKLOADS[name].shape, WORKLOADS[name].like
        preset = [
            *(shape.overrides() if shape else [f"experiment=bench/{like or name}"]),
            *WORKLOADS[name].overrides,
            f"stop.{counter}={steps}",
            f"metrics.every_steps={steps // 20}",
            "eval.episodes=0",
        ]
        command = [sys.executable, "-m", "rltrain", *preset, *overrides]
        result = measure([*command, f"hydra.run.dir={folder}"], RLTRAIN_CACHE=cache, TORCHINDUCTOR_CACHE_DIR=cache)
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    first, last = rows[len(rows) // 4], rows[-1]
    result.rate = (last[counter] - first[counter]) / (last["train_seconds"] - first["train_seconds"])
    result.episode_return = last.get("eval_return_mean", last.get("episode_return_mean"))
    return result


def run_peer(python: Path, name: str, peer: Peer, threads: int, data: list[str]) -> Measurement:
    command = [
        python,
        HERE / "peers" / peer.script,
        WORKLOADS[name].shape or WORKLOADS[name].like or name,
        threads,
        WORKLOADS[name].steps,
        *peer.arguments,
        *data,
    ]
    result = measure(command, cores=threads, PYTHONPATH=os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")]))
    printed = json.loads(result.output.splitlines()[-1])
    return dataclasses.replace(result, rate=printed["rate"], episode_return=printed["return"])


def median(results: list[Measurement]) -> Measurement:
    middle = sorted(results, key=lambda result: result.rate)[len(results) // 2]
    return dataclasses.replace(middle, seconds=statistics.median(result.seconds for result in results))


def print_row(
    name: str, trainer: str, result: Measurement, ratio: float | None = None, cold: float | None = None
) -> None:
    times = f"{result.seconds:.1f}" + ("" if cold is None else f" ({cold:.1f})")
    episode_return = "" if result.episode_return is None else f"{result.episode_return:.0f}"
    cells = [f"`{name}`", trainer, f"{result.rate:,.0f}", f"**{ratio:.2f}x**" if ratio else "", times]
    print("|", " | ".join([*cells, f"{result.megabytes:.0f}", episode_return]), "|", flush=True)


def compare(name: str, options: argparse.Namespace, scratch: str) -> None:
    data = [pendulum_steps(scratch)] if name == "cql" else []
    peers = [peer for peer in WORKLOADS[name].peers if options.device == "cpu" or peer.environment == "sb3"]
    pythons = {peer: Path(sys.executable) if options.no_install else peer_python(peer.environment) for peer in peers}
    thread_counts = sorted({1, min(len(os.sched_getaffinity(0)), 8)}) if options.device == "cpu" else [8]
    tried = {(peer, n): run_peer(pythons[peer], name, peer, n, data) for peer in peers for n in thread_counts}
    best = {peer: max(thread_counts, key=lambda n, peer=peer: tried[peer, n].rate) for peer in peers}
    results = {peer: tried[peer, best[peer]] for peer in peers}
    fastest = max(peers, key=lambda peer: results[peer].rate)

    base = [f"device={options.device}", *(f"dataset.path={path}" for path in data)]
    caches = {variant: options.cache or tempfile.mkdtemp(dir=scratch) for variant in ("", *WORKLOADS[name].variants)}
    cold = {variant: run_rltrain(name, base + variant.split(), cache).seconds for variant, cache in caches.items()}
    # In turns, since a shared machine's speed drifts.
    theirs, ours = [], {variant: [] for variant in caches}
    for _ in range(options.repeats):
        theirs.append(run_peer(pythons[fastest], name, fastest, best[fastest], data))
        for variant, cache in caches.items():
            ours[variant].append(run_rltrain(name, base + variant.split(), cache))
    results[fastest] = median(theirs)
    for variant, result in ((variant, median(runs)) for variant, runs in ours.items()):
        trainer = f"rltrain `{variant}`" if variant else "rltrain"
        print_row(name, trainer, result, result.rate / results[fastest].rate, None if options.cache else cold[variant])
    for peer, result in results.items():
        print_row(name, peer.name, result)


def pendulum_steps(folder: str) -> str:
    """Random play, in the D4RL layout. The speed of an update does not depend on how good the data is."""
    import gymnasium as gym
    import numpy as np

    env, rows = gym.make("Pendulum-v1"), []
    env.action_space.seed(0)
    for episode in range(50):
        (obs, _), over = env.reset(seed=episode), False
        while not over:
            action = env.action_space.sample()
            after, reward, _, over, _ = env.step(action)
            rows.append((obs, action, reward, after, False, over))
            obs = after
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    np.savez(Path(folder, "pendulum.npz"), **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
    return str(Path(folder, "pendulum.npz"))


def compare_operations(name: str, repeats: int) -> None:
    script, peer = OPERATIONS[name]
    commands = [[sys.executable, HERE / script, "rltrain"], [peer_python(peer), HERE / script, peer]]
    rounds = [[json.loads(measure(command).output.splitlines()[-1]) for command in commands] for _ in range(repeats)]
    print(f"\n| `{name}`, µs | rltrain | {peer} | Ratio |\n|---|---|---|---|")
    for operation in (key for key, value in rounds[0][1].items() if isinstance(value, float)):
        ours, theirs = (statistics.median(results[side][operation] for results in rounds) for side in (0, 1))
        print(f"| {operation} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join([*WORKLOADS, *OPERATIONS])}; by default the main ones")
    parser.add_argument("--wide", action="store_true", help="the workloads that nothing was tuned to")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="with cuda, SB3 is the only peer")
    parser.add_argument("--cache", help="reuse this compile cache, and so skip the cold times")
    parser.add_argument("--no-install", action="store_true", help="the peers are in this interpreter already")
    options = parser.parse_args()
    usual = [*MAIN, *OPERATIONS] if options.device == "cpu" else ["sac", "dqn", "ppo_mujoco"]
    names = options.names or (list(WIDE) if options.wide else usual)
    if unknown := set(names) - {*WORKLOADS, *OPERATIONS}:
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(
        "| Workload | Trainer | Steps/s | Ratio | Process s (cold) | Peak MB | Return |\n|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in names if name in WORKLOADS):
            compare(name, options, scratch)
    for name in (name for name in names if name in OPERATIONS):
        compare_operations(name, options.repeats)


if __name__ == "__main__":
    main()
