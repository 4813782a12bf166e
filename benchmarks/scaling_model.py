"""APPO's steps a second against workers and learners: `python benchmarks/scaling_model.py [--tiny]`.

It measures the constants of the model in docs/scaling.md, checks the model on other runs that fit on two cores, and
extrapolates. The env is CartPole with 1 ms of sleep in each step, so that a worker needs next to no core.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from learners import measure

TINY = "--tiny" in sys.argv
ENVS, TICKS, BATCH, EPOCHS = 16, 32, 256, 5  # of each worker; of a fragment; of each learner; APPO's default
NETWORK_BYTES_A_SECOND = 1.25e9  # assumed: 10 Gbit/s
CHECKS = [(4, 1, EPOCHS), (16, 1, EPOCHS), (8, 2, EPOCHS), (8, 1, 300), (8, 2, 300)]  # workers, learners, epochs
CORES, LEARNERS = (4, 16, 64, 256, 1000), (1, 2, 4, 8, 16, 32)


def run(workers: int, learners: int, epochs: int, *, asleep: float = 0.001) -> dict[str, float]:
    """Workers that are ahead pause, since here they would take the learners' cores."""
    overrides = [
        *("algorithm=appo", f"algorithm.epochs={epochs}", f"algorithm.batch_size={BATCH * learners}"),
        *(f"env.id={Path(__file__).with_name('scaling.py')}:Slow", f"env.kwargs.asleep={asleep}"),
        *(f"runner.workers={workers}", f"runner.num_envs={workers * ENVS}", f"runner.fragment_length={TICKS}"),
        *("runner.surplus=pause", *["compile=false"] * TINY),
    ]
    return measure(" ".join(overrides), learners, 0 if TINY else 4)


@dataclass
class Model:
    """In seconds, but for `bytes`."""

    worker: float
    update: float
    own: float
    shared: float
    exchange: float
    bytes: float

    @classmethod
    def measured(cls) -> Model:
        """The learners' constants come from runs in which they are the limit, so that no time is spent waiting."""
        epochs, each = (20, 1) if TINY else (100, 4)
        one, two = (run(each * learners, learners, epochs, asleep=0) for learners in (1, 2))
        update, shared = one["u, ms for an update"] / 1e3, one["c, us of connectors for a step"] / 1e6
        own = 1 / one["steps a second"] - shared - update * epochs / BATCH
        exchange = (2 * (1 / two["steps a second"] - shared) - own) * BATCH / epochs - update
        return cls(1 / run(1, 1, EPOCHS)["steps a second"], update, own, shared, exchange, one["b, bytes of a step"])

    def rate(self, workers: int, learners: int, epochs: int = EPOCHS) -> float:
        updates = (self.update + (learners - 1) * self.exchange) * epochs / BATCH
        gathering = self.bytes / NETWORK_BYTES_A_SECOND * (learners - 1) / learners
        return min(workers / self.worker, 1 / ((updates + self.own) / learners + self.shared + gathering))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    model = Model.measured()
    print(
        f"Measured: w = {1e6 * model.worker:,.0f} us, u = {1e6 * model.update:,.0f} us, r = {1e6 * model.own:.2f} us, "
        f"c = {1e6 * model.shared:.2f} us, x = {1e6 * model.exchange:,.0f} us, b = {model.bytes:.0f} B\n"
    )
    print("| Workers | Learners | Epochs | Model | Measured | Error |\n|---|---|---|---|---|---|")
    for point in [(2, 1, EPOCHS)] if TINY else CHECKS:
        predicted, found = model.rate(*point), run(*point)["steps a second"]
        print_row(*point, f"{predicted:,.0f}", f"{found:,.0f}", f"{predicted / found - 1:+.0%}")
    print("\nExtrapolation, not measurement: steps a second, where each core that no learner takes has a worker.\n")
    print_row("Cores", *(f"{learners} learner{'s' * (learners > 1)}" for learners in LEARNERS))
    print("|---" * (1 + len(LEARNERS)) + "|")
    for cores in CORES:
        rates = [model.rate((cores - n) // n * n, n) if 2 * n <= cores else None for n in LEARNERS]
        print_row(f"{cores:,}", *("" if rate is None else f"{float(f'{rate:.2g}'):,.0f}" for rate in rates))


if __name__ == "__main__":
    main()
