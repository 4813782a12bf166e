"""Places a run's other learners on Ray's nodes, one on each in turn."""

import os
from collections.abc import Callable
from typing import Any

_MARK = "RLTRAIN_LEARNER_ON_RAY"


def in_a_learner() -> bool:
    return _MARK in os.environ


class _Host:
    def run(self, work: Callable[[int, int, str], None], rank: int, place: int, address: str) -> None:
        os.environ[_MARK] = str(rank)
        work(rank, place, address)


class RayHosts:
    """A learner reserves nothing, so that it never waits for the CPUs that workers hold."""

    def __init__(self, ray: Any) -> None:
        self._ray, here = ray, ray.get_runtime_context().get_node_id()
        nodes = [
            node for node in ray.nodes() if node["Alive"] and (node["Resources"].get("CPU") or node["NodeID"] == here)
        ]
        self._nodes = sorted(nodes, key=lambda node: (node["NodeID"] != here, node["NodeID"]))
        self.address: str = self._nodes[0]["NodeManagerAddress"]
        self._actors: list[Any] = []
        self._lives: list[Any] = []

    def start(self, work: Callable[[int, int, str], None], learners: int) -> None:
        ray = self._ray
        for rank in range(1, learners):
            place, number = divmod(rank, len(self._nodes))
            node = self._nodes[number]
            there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            self._actors.append(ray.remote(_Host).options(num_cpus=0, scheduling_strategy=there).remote())
            self._lives.append(self._actors[-1].run.remote(work, rank, place, node["NodeManagerAddress"]))

    def ended(self) -> str | None:
        done = self._ray.wait(self._lives, num_returns=len(self._lives), timeout=0)[0]
        for life in done:
            try:
                self._ray.get(life)
            except self._ray.exceptions.RayError as error:
                return f"Learner {self._lives.index(life) + 1} has ended ({str(error).strip().splitlines()[-1]})"
        return f"Learner {self._lives.index(done[0]) + 1} has ended" if done else None

    def close(self, seconds: float) -> None:
        if self._lives:
            self._ray.wait(self._lives, num_returns=len(self._lives), timeout=seconds)
        for actor in self._actors:
            self._ray.kill(actor)
