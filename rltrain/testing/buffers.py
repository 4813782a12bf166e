"""The conformance check for buffers."""

import contextlib
import copy
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from rltrain.episodes.buffer import Batch, BatchSpec, Buffer
from rltrain.episodes.columnar import Episodes
from rltrain.episodes.single_agent import SingleAgentEpisode
from rltrain.episodes.views import View
from rltrain.support import states
from rltrain.testing import probe
from rltrain.testing.trial import configured, expect, same
from rltrain.trees import tree_map

_VIEWS = {"obs": View("obs"), "frames": View("obs", "-1:0")}
_SPEC = BatchSpec(batch_size=8, gamma=0.9, views=_VIEWS)


def check_buffer(name: str, overrides: Sequence[str] = ()) -> None:
    """Every row that it serves is a step that was added, and its state is complete. Sequences are not checked.

    Some 120 steps are added, so pass a small capacity too, to check what happens when the buffer is full.
    """
    part = configured([f"buffer={name}", *overrides]).buffer
    with contextlib.ExitStack() as stack:
        buffer, twin, restored = (stack.enter_context(contextlib.closing(part.build(_SPEC))) for _ in range(3))
        fragments, served = list(_fragments()), []
        for episodes in fragments[:-2]:
            before = copy.deepcopy(episodes.columns)
            batches = _use(buffer, episodes)
            expect(same(before, episodes.columns), "The buffer changed the episodes that it was given.")
            for batch in batches:
                _check_rows(batch, newest=int(episodes.ids.max()))
            expect(same(batches, _use(twin, episodes)), "Two buffers with one spec.seed drew different batches.")
            served.append((batches, copy.deepcopy(batches)))
        expect(all(same(*pair) for pair in served), "A batch was overwritten after it had been served.")
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "state.zip")
        states.save(path, {"buffer": buffer.state_dict()}, version=1)
        restored.load_state_dict(states.load(path, version=1)["buffer"])
        for episodes in fragments[-2:]:
            expect(
                same(_without_index(_use(buffer, episodes)), _use(restored, episodes)),
                "After load_state_dict, the buffer drew other batches than the one that was saved.",
            )
        if buffer.prioritized:
            _check_priorities(buffer)


def _fragments() -> Iterator[Episodes]:
    """Three episodes side by side, each in two chunks."""
    for first in range(1, 25, 3):
        episodes = [_episode(tag) for tag in range(first, first + 3)]
        for part in (slice(0, 2), slice(2, None)):
            yield Episodes.from_episodes(episode.slice(part, len_lookback_buffer=1) for episode in episodes)


def _episode(tag: int) -> SingleAgentEpisode:
    episode = SingleAgentEpisode(tag)
    episode.add_env_reset(probe.observation(tag, 0))
    for t in range(probe.length(tag)):
        ends, terminal = t + 1 == probe.length(tag), probe.terminates(tag)
        flags = {"terminated": ends and terminal, "truncated": ends and not terminal}
        episode.add_env_step(probe.observation(tag, t + 1), action=10 * tag + t, reward=probe.reward(tag, t), **flags)
    return episode


def _use(buffer: Buffer, episodes: Episodes) -> tuple[Batch, ...]:
    buffer.add(episodes)
    expect(len(buffer) > 0, "The buffer's length is 0 after steps were added.")
    batches = (buffer.sample(), *buffer)
    expect(len(batches) > 1, "Iterating over the buffer gave no batch.")
    buffer.update_priorities(index=batches[0]["index"], priority=batches[0]["rewards"].abs())
    return batches


def _without_index(batches: tuple[Batch, ...]) -> tuple[Batch, ...]:
    """An index only has to lead back to its row, so a restored buffer may number its rows anew."""
    return tuple({name: column for name, column in batch.items() if name != "index"} for batch in batches)


def _check_rows(batch: Batch, *, newest: int) -> None:
    """A buffer for replay also gives `next_` views and `discounts`, over any number of steps."""
    replay = ["next_obs", "next_frames", "discounts"] if "next_obs" in batch else []
    missing = {*_VIEWS, "actions", "rewards", "weights", "index", *replay} - set(batch)
    expect(not missing, f"A batch lacks {', '.join(sorted(missing))}, for the views {list(_VIEWS)}.")
    expect(len(batch["index"]) <= _SPEC.batch_size, "A batch has more rows than spec.batch_size.")
    for name in {"rewards", "weights", "discounts", "mask"} & set(batch):
        expect(getattr(batch[name], "dtype", None) == torch.float32, f"{name} must be a float32 tensor.")
    real = batch.get("mask", torch.ones(len(batch["index"]))).nonzero().flatten()
    for row in (tree_map(lambda column, i=i: column[i].numpy(), batch) for i in real):
        tag, t = map(int, probe.tag_and_time(row["obs"]))
        expect(1 <= tag <= newest and t < probe.length(tag), "A row is no step that was added, or is a final one.")
        later = int(probe.tag_and_time(row["next_obs"])[1]) if replay else t + 1
        expect(t < later <= probe.length(tag), f"next_obs of step {t} is at time {later}, which does not follow it.")
        wanted = {
            "actions": 10 * tag + t,
            "frames": _frames(tag, t),
            "rewards": sum(_SPEC.gamma**k * probe.reward(tag, t + k) for k in range(later - t)),
            "next_obs": probe.observation(tag, later),
            "next_frames": _frames(tag, later),
            "discounts": 0 if later == probe.length(tag) and probe.terminates(tag) else _SPEC.gamma ** (later - t),
        }
        for name in ("actions", "frames", "rewards", *replay):
            where = f"At step {t} of a {'terminated' if probe.terminates(tag) else 'truncated'} episode"
            expect(
                same(row[name], wanted[name], tolerance=1e-5), f"{where}, {name} is {row[name]}, not {wanted[name]}."
            )


def _frames(tag: int, t: int) -> np.ndarray:
    return np.stack([probe.observation(tag, t - 1) * (t > 0), probe.observation(tag, t)])


def _check_priorities(buffer: Buffer) -> None:
    favourite = buffer.sample()["index"][:1]
    buffer.update_priorities(index=favourite, priority=torch.tensor([1e6]))
    drawn = torch.cat([buffer.sample()["index"] for _ in range(200)])
    share = (drawn == favourite).float().mean()
    expect(share > 2 / len(buffer), f"The step with by far the highest priority made up only {share:.1%} of the draws.")
