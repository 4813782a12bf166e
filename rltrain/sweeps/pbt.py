"""Population-based training: between rounds, the worst members take a good one's state, with changed settings."""

import dataclasses
import json
import math
import random
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rltrain.config.registry import Registry
from rltrain.config.sweepers import PBTConfig
from rltrain.errors import UserError
from rltrain.persistence import named_code, trust
from rltrain.support import files
from rltrain.sweeps.folder import SCHEDULE_FILE
from rltrain.sweeps.loop import Contender, SearchLoop
from rltrain.sweeps.search_space import Dimension, rounded

_FORMAT_VERSION = 1
_CHANGE = re.compile(r"algorithm\.\w+=[-+.\de]+")


@dataclasses.dataclass(frozen=True)
class Lineage:
    """How a member's state came about: the settings that it began with, and each change since."""

    start: list[str]
    changes: list[dict[str, Any]]
    """Each has `at`, a share of the budget, and `settings`."""


def search(loop: SearchLoop, config: PBTConfig) -> None:
    if config.replay:
        _replay(loop, read_schedule(Path(config.replay)))
        return
    rng, space = random.Random(loop.seed), loop.space
    members = [loop.enter(number, space.draw(rng)) for number in range(config.n_trials)]
    lineages = [Lineage(space.lines(member.settings), []) for member in members]
    if not any(_changeable(loop, member.overrides) for member in members):
        raise UserError(
            "PBT changes the numbers under `algorithm.` that do not shape a network, and this search has none. "
            "Add one, such as 'algorithm.lr=tag(log,interval(1e-4,1e-2))', or use hydra/sweeper=halving."
        )
    count = max(1, int(config.replace * len(members)))
    ranked: list[Contender] = []
    for stage in range(config.rounds):
        for member in members:
            member.donor, member.changes = None, []
            if ranked and member not in ranked[: len(members) - count]:
                donor = ranked[int(rng.random() * min(max(1, count // 2), len(ranked)))]
                lineage = lineages[donor.number]
                changed = {
                    key: perturbed(donor.settings[key], space.dimensions[key], bounds, config.factor, rng)
                    for key, bounds in _changeable(loop, [*lineage.start, *space.fixed.values()]).items()
                }
                member.donor, member.changes = donor.number, space.lines(changed)
                member.settings = donor.settings | changed
                change = {"at": stage / config.rounds, "settings": member.changes}
                lineages[member.number] = Lineage(lineage.start, [*lineage.changes, change])
        if not (ranked := loop.play(members, stage=stage, until=(stage + 1) / config.rounds)):
            break
    if ranked:
        schedule = {"format_version": _FORMAT_VERSION} | dataclasses.asdict(lineages[ranked[0].number])
        files.write_json(loop.sweep.path / SCHEDULE_FILE, schedule)
    loop.conclude(ranked[0] if ranked else None)


def perturbed(value: Any, dimension: Dimension, bounds: Mapping[str, float], factor: float, rng: random.Random) -> Any:
    """A neighbour in a list or a range. An interval says only where to start, so its values may leave it."""
    direction = 1 if (share := rng.random()) >= 0.5 else -1
    if dimension.values:
        values = sorted(dimension.values)
        return values[min(max(values.index(value) + direction, 0), len(values) - 1)]
    # From the factor's root up. With the factor alone, two copies of one member would often be the same.
    scale = factor ** (share if direction > 0 else share - 1)
    if isinstance(value, int):
        new = round(value * scale)
        new += direction * (new == value)
    elif bounds.get("at most", bounds.get("below")) == 1:  # by its odds, so that a discount of 0.99 moves by a little
        new = rounded(value * scale / (value * scale + 1 - value))
    else:
        new = rounded(value * scale)
    new = min(max(new, bounds.get("at least", -math.inf)), bounds.get("at most", math.inf))
    return new if bounds.get("above", -math.inf) < new < bounds.get("below", math.inf) else value


def _changeable(loop: SearchLoop, overrides: list[str]) -> dict[str, Mapping[str, float]]:
    """The searched settings that a run with these overrides can change as it goes, with their bounds."""
    composed = loop.compose(overrides)
    algorithm = Registry(list(composed.plugins)).get("algorithm", composed.algorithm.name)
    declared = {f"algorithm.{item.name}": item.metadata for item in dataclasses.fields(algorithm.config_class)}
    return {
        key: declared[key].get("bounds", {})
        for key, dimension in loop.space.dimensions.items()
        if key in declared
        and not declared[key].get("inherited")
        and all(type(value) in (int, float) for value in dimension.texts)
    }


def read_schedule(path: Path) -> Lineage:
    try:
        values = json.loads(path.read_bytes())
        version, lineage = values.pop("format_version"), Lineage(**values)
        times = [0, *(change["at"] for change in lineage.changes), 1]
        lines = [line for change in lineage.changes for line in change["settings"]]
        is_newer, actions = version > _FORMAT_VERSION, named_code.in_arguments(lineage.start)
        is_sound = times == sorted(set(times)) and all(map(_CHANGE.fullmatch, lines))
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        is_newer = is_sound = False
    if is_newer:
        raise UserError(f"{path} has format version {version}, and this rltrain reads up to {_FORMAT_VERSION}.")
    if not is_sound:
        raise UserError(f"{path} is no schedule. Give hydra.sweeper.replay the {SCHEDULE_FILE} that PBT wrote.")
    trust.require(path, actions)
    return lineage


def _replay(loop: SearchLoop, lineage: Lineage) -> None:
    space = loop.space
    member = Contender(0, [*lineage.start, *space.fixed.values()], space.settings(lineage.start))
    ends = [*(change["at"] for change in lineage.changes), 1.0]
    steps: list[list[str]] = [[], *(change["settings"] for change in lineage.changes)]
    for stage, changes in enumerate(steps):
        member.changes, member.settings = changes, member.settings | space.settings(changes)
        if not (ranked := loop.play([member], stage=stage, until=ends[stage])):
            break
    loop.conclude(ranked[0] if ranked else None)
