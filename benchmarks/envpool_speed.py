"""PPO on EnvPool's CartPole and HalfCheetah, beside SB3 on the same pool. It needs the extra `envpool`."""

import argparse
import os
import tempfile
from pathlib import Path

from run import median, peer_python, print_row, run_peer, run_rltrain
from workloads import REQUIREMENTS, Peer

REQUIREMENTS["sb3_envpool"] = [*REQUIREMENTS["sb3"], "envpool==1.2.5"]
CORES = min(len(os.sched_getaffinity(0)), 8)
POOL_THREADS = {"ppo_small": 1, "ppo_mujoco": CORES}  # a CartPole's step is too short to hand to another thread


def compare(name: str, python: Path, repeats: int, cache: str) -> None:
    peer = Peer("SB3", "sb3_envpool", "sb3_envpool_peer.py", (str(POOL_THREADS[name]),))
    overrides = ["env=envpool", f"env.kwargs.num_threads={POOL_THREADS[name]}", "device=cpu"]
    threads = max(sorted({1, CORES}), key=lambda count: run_peer(python, name, peer, count, []).rate)
    run_rltrain(name, overrides, cache)  # it fills the cache
    # In turns, since a shared machine's speed drifts.
    turns = [(run_rltrain(name, overrides, cache), run_peer(python, name, peer, threads, [])) for _ in range(repeats)]
    ours, theirs = (median(list(side)) for side in zip(*turns, strict=True))
    print_row(name, "rltrain `env=envpool`", ours, ours.rate / theirs.rate)
    print_row(name, "SB3 on EnvPool", theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=POOL_THREADS, help="one workload")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--python", type=Path, help="an interpreter that has SB3 and EnvPool already")
    options = parser.parse_args()
    python = options.python or peer_python("sb3_envpool")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print("| Workload | Trainer | Steps/s | Ratio | Process s | Peak MB | Return |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        for name in [options.only] if options.only else POOL_THREADS:
            compare(name, python, options.repeats, cache)


if __name__ == "__main__":
    main()
