"""What normalising costs each workload: its rate with it, as a share of its rate without. Run nothing meanwhile."""

import argparse
import statistics
import tempfile

from run import pendulum_steps, run_rltrain
from workloads import MAIN

from rltrain.accelerate.cpu_library import cache_directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MAIN), help="workloads, the wide ones too")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Workload | Steps/s | With `normalize=false` | Cost |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names:
            data = [f"dataset.path={pendulum_steps(scratch)}"] if name == "cql" else []
            # In turns, since a shared machine's speed drifts.
            rates = [
                [run_rltrain(name, [*data, f"normalize={on}"], str(cache_directory())).rate for on in (True, False)]
                for _ in range(options.repeats)
            ]
            scaled, raw = map(statistics.median, zip(*rates, strict=True))
            print(f"| `{name}` | {scaled:,.0f} | {raw:,.0f} | {1 - scaled / raw:.0%} |", flush=True)


if __name__ == "__main__":
    main()
