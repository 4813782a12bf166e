"""`init_from` between every two algorithms, from a rule that overstocks. The same command goes on."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import problems
from learning import CODE, header, logged, row

import rltrain

OFFLINE = {"bc": 1000, "iql": 1600, "cql": 800}
ONLINE = {"ppo": 40_000, "sac": 4000, "dqn": 16_000}
EPISODES, EVALUATIONS = 16, 8


def overstock(obs: dict) -> np.ndarray:
    return problems.StockControl.rule(BOX, obs, cover=1.7)


def overstock_pallets(obs: dict) -> int:
    return problems.StockControl.rule(PALLETS, obs, cover=1.7)


BOX, PALLETS = problems.StockControl(), problems.StockControl(pallets=True)


def returns(folder: Path, algorithm: str, *overrides: str) -> list[float]:
    """Of each evaluation."""
    if not (folder / "result.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        steps, counter = (OFFLINE | ONLINE)[algorithm], "updates" if algorithm in OFFLINE else "env_steps"
        run = [f"algorithm={algorithm}", f"stop.{counter}={steps}", f"eval.every_steps={steps // EVALUATIONS}"]
        run += [f"eval.episodes={EPISODES}", "threads=1", "compile=true", "logger=[jsonl]"]
        rltrain.train([*run, *overrides, f"hydra.run.dir='{folder}'"])
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [metrics["eval_return_mean"] for metrics in rows if "eval_return_mean" in metrics]


def table(folder: Path, pallets: bool, seed: int, only: list[str]) -> None:
    env, rule = (PALLETS, overstock_pallets) if pallets else (BOX, overstock)
    rng, names = np.random.default_rng(seed), [name for name in OFFLINE | ONLINE if pallets or name != "dqn"]
    data = logged(
        env, [lambda obs: env.action_space.sample() if rng.random() < 0.1 else rule(obs)] * 100, folder / "log.npz"
    )
    usual = [f"env.id={CODE}:StockControl", f"env.kwargs.pallets={pallets}", f"seed={seed}"]
    header(f"{env.action_space.__class__.__name__} source", "Its return", *(f"to `{name}`" for name in names))
    for source in (name for name in ["rule", *names] if not only or name in only):
        if source == "rule":
            start = f"{Path(__file__).resolve()}:{rule.__name__}"
            command = [sys.executable, "-m", "rltrain", "eval", start, *usual, f"--episodes={EPISODES}", "--json"]
            own = json.loads(subprocess.check_output(command))["eval_return_mean"]
        else:
            own = returns(start := folder / source, source, *usual, *[data] * (source in OFFLINE))[-1]
        cells = []
        for name in names:
            curve = returns(
                folder / f"{source}-{name}", name, *usual, *[data] * (name in OFFLINE), f"init_from='{start}'"
            )
            cells.append(" ".join(f"{value / own - 1:+.0%}" for value in (curve[0], min(curve), curve[-1])))
        row(source, f"{own:,.0f}", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help="by default all")
    parser.add_argument("--folder", type=Path, default=Path("outputs/fine_tuning"), help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1, help="the defaults were tuned on 0, and from 100 up")
    options = parser.parse_args()
    print("Each cell has the first, the lowest and the last evaluation, against the source's return.")
    for pallets in (False, True):
        table(options.folder.resolve() / f"{options.seed}-{pallets}", pallets, options.seed, options.sources)


if __name__ == "__main__":
    main()
