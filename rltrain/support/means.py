"""Averages between two rows of metrics."""


class Means:
    def __init__(self) -> None:
        self.totals: dict[str, list[float]] = {}

    def add(self, name: str, value: float) -> None:
        total = self.totals.setdefault(name, [0.0, 0])
        total[0] += float(value)
        total[1] += 1

    def merge(self, totals: dict[str, list[float]]) -> None:
        for name, (value, count) in totals.items():
            total = self.totals.setdefault(name, [0.0, 0])
            total[0] += value
            total[1] += count

    def take(self) -> dict[str, float]:
        """The mean of each value since the last time."""
        totals, self.totals = self.totals, {}
        return {name: total / count for name, (total, count) in totals.items()}
