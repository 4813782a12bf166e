"""Resumes a run with another number of learners. Replay is dealt out again, and the envs start new episodes."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from rltrain.episodes.columnar import Episodes
from rltrain.errors import UserError
from rltrain.training.assembly import Assembly
from rltrain.training.crew import dealing
from rltrain.training.crew.leader import Leader
from rltrain.training.learner import Learner
from rltrain.training.mixing import stores_of


def resize(parts: Assembly, leader: Leader | None, run: Mapping[str, Any]) -> None:
    """`run` is that part of a checkpoint."""
    others, learners = run.get("others", {}), parts.config.learners
    data, seen = getattr(parts.runner, "data", None), next(iter(run["learners"].values()))["statistics"]["steps"]
    if data and 0 < seen < data.steps:
        raise UserError(f"The run stopped while it read its dataset. Resume it with learners={1 + len(others)} first.")
    keep_dataset_position(parts, run["runner"])
    for rank in range(1, learners) if leader else ():
        leader.tell(rank, "keep_dataset_position", run["runner"])  # type: ignore[union-attr]
    for name, learner in parts.learners.items():
        saved = dict(run["learners"][name])
        buffers = [saved.pop("buffer"), *(other["buffers"][name] for other in others.values())]
        learner.load_state_dict(saved)
        for part, episodes in enumerate(_contents(learner, buffers) if learner.module.config.replays else ()):
            for rank in range(learners):
                hand = dealing.hand(episodes, rank, learners, learner.module.lookback)
                if rank and leader:
                    leader.tell(rank, "refill", name, part, hand)
                else:
                    learner.refill(part, hand)
    if parts.runner.steps_per_action:
        logging.getLogger("rltrain").info("The number of learners has changed, so the envs start new episodes.")


def keep_dataset_position(parts: Assembly, runner_state: dict[str, Any]) -> None:
    if not parts.runner.steps_per_action:
        parts.runner.load_state_dict(runner_state)
    elif parts.config.dataset.path:
        parts.runner.load_state_dict({"dataset": runner_state["dataset"]})


def _contents(learner: Learner, states: list[dict[str, Any]]) -> list[Episodes]:
    """For each of a learner's stores, the steps that all the earlier learners had there."""
    if not all(hasattr(store, "contents") for store in stores_of(learner.buffer)):
        raise UserError(
            f"{learner.module.config.buffer} cannot hand its steps to other learners, as it has no `contents` method. "
            f"Resume with learners={len(states)}, or start a new run with init_from."
        )
    contents = []
    for state in states:
        with contextlib.closing(learner.new_buffer(len(states))) as buffer:
            buffer.load_state_dict(state)
            contents.append([store.contents() for store in stores_of(buffer)])
    return [dealing.pooled(of_store) for of_store in zip(*contents, strict=True)]
