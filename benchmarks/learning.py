"""Trains one config on several seeds, and prints each seed's evaluation: `learning.py SEEDS OVERRIDE...`."""

import json
import statistics
import sys
import tempfile

import rltrain


def main(seeds: str, *overrides: str) -> None:
    finals = []
    for seed in range(int(seeds)):
        with tempfile.TemporaryDirectory() as folder:
            result = rltrain.train([*overrides, f"seed={seed}", "logger=[jsonl]", f"hydra.run.dir={folder}"])
            rows = map(json.loads, (result.run_dir / "metrics.jsonl").read_text().splitlines())
            curve = [f"{row['eval_return_mean']:.4g}" for row in rows if "eval_return_mean" in row]
        others = {
            name: round(value, 3)
            for name, value in result.metrics.items()
            if name.endswith("_rate") or name == "episode_return_mean"
        }
        print(
            f"seed {seed}: {result.env_steps:,} steps, {result.train_seconds:.0f} s, returns {' '.join(curve)}",
            others,
            flush=True,
        )
        finals.append(result.metrics["eval_return_mean"])
    print(f"median {statistics.median(finals):.4g}, worst {min(finals):.4g}: {' '.join(overrides)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
