"""Starts a run's policies from `init_from`: it loads what fits, and distils the rest."""

import contextlib
import copy
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping

from rltrain.accelerate import Accelerator
from rltrain.config import typed
from rltrain.config.schema import Config
from rltrain.datasets.dataset import Dataset
from rltrain.episodes.columnar import Episodes
from rltrain.errors import UserError
from rltrain.estimation.estimator import sample_episodes
from rltrain.persistence.policy_file import PolicyFile
from rltrain.policy.following import actions_along
from rltrain.policy.module import PolicyModule
from rltrain.policy.normalization import Standardizer
from rltrain.policy.rule import Rule
from rltrain.protocols import EnvSource
from rltrain.sampling.sampler import Sampler
from rltrain.sampling.settings import SamplerSettings
from rltrain.spaces import Spaces, action_kind, space_tree
from rltrain.support.moments import Moments
from rltrain.support.seeding import derive_seed, global_generators
from rltrain.training import distilling
from rltrain.training.inheritance import shaping_keys
from rltrain.training.roster import Roster
from rltrain.trees import Tree, flattened, tree_map

log = logging.getLogger("rltrain")
_CLOSE, _ENOUGH = 0.1, 0.7  # in half-ranges of a Box, and as a share of the steps
_INERTIA, _FLAT = 30, 10
_REWARD_SCALE = "pipeline.scaler"


def warm_start(config: Config, saved: PolicyFile | None, roster: Roster, env: EnvSource | None) -> None:
    """Without `saved`, the source is a rule."""
    accelerator = Accelerator(config.device, compile=False, cuda_graphs=False)
    teachers: dict[str, PolicyModule] = {}
    changed: dict[str, list[str]] = {}
    afresh = {name: copy.deepcopy(roster.modules[name].state_dict()) for name in roster.trained}
    for name in roster.trained:
        student = roster.modules[name]
        if saved is None:
            teachers[name] = Rule(name, str(config.init_from), config, student.spaces, accelerator)
            continue
        source = saved.policy_for(roster.agents_of(name)[0])
        _check_spaces(saved.spaces(source), student.spaces, saved)
        is_whole = _load(student, saved, source)
        if differences := _differences(student, saved, source):
            changed[name] = differences
        if differences or not is_whole:
            teachers[name] = saved.module(source, accelerator, config.plugins or None)
            teachers[name].name = name
    if not teachers:
        return
    with global_generators(derive_seed(config.seed, "warm start"), accelerator.device), contextlib.ExitStack() as stack:
        rounds = _played(config, roster, teachers, env, accelerator) if env else _logged(config, roster)
        first, teach = next(rounds), {}
        for name, teacher in teachers.items():
            student, wanted = roster.modules[name], actions_along(teacher, first[name])
            if saved and config.dataset.path and _renew_for_data(student, afresh[name], config, roster):
                log.info("The statistics of %s would flatten this data, so no weights are taken after all.", saved.path)
            elif not saved:
                _take_statistics(student, first[name])
            elif distilling.agreement(student, wanted, first[name], 1e-3) > 0.99:
                continue
            elif name in changed:
                log.info("This run has another %s, so no weights are taken after all.", ", ".join(changed[name]))
                keeps = "pipeline." if all(key.startswith(("model", "action")) for key in changed[name]) else ()
                student.load_state_dict(
                    {k: v for k, v in afresh[name].items() if not k.startswith(keeps)}, strict=False
                )
                if not keeps:
                    _take_statistics(student, first[name])
            log.info("Distilling %s into %s.", config.init_from, student.config.algorithm)
            teach[name] = stack.enter_context(distilling.lessons(student))
        for number, episodes in enumerate(itertools.chain([first], rounds) if teach else (), 1):
            for name in teach:
                wanted = actions_along(teachers[name], episodes[name])
                if number <= distilling.ROUNDS:
                    teach[name](episodes[name], wanted)
                else:
                    _report(roster.modules[name], wanted, episodes[name])


def steady_statistics(module: PolicyModule, steps: float) -> None:
    """Other statistics make another policy. So those that it starts with outweigh the `steps` that it will see."""
    for moments in _statistics(module):
        if moments.count:
            moments.count.clamp_(min=_INERTIA * min(steps, 10**6))


def _statistics(module: PolicyModule) -> list[Moments]:
    standardizers = [part for part in module.pipeline.modules() if isinstance(part, Standardizer)]
    return [moments for part in standardizers for moments in part.modules() if isinstance(moments, Moments)]


def _renew_for_data(module: PolicyModule, afresh: Mapping[str, object], config: Config, roster: Roster) -> bool:
    """Starts afresh on the data's statistics, if under the inherited ones some entry would hardly vary."""
    loaded, scales = copy.deepcopy(module.state_dict()), [moments.scale.clone() for moments in _statistics(module)]
    module.load_state_dict(afresh)
    _take_statistics(module, next(_logged(config, roster))[module.name])
    if any((own.scale > _FLAT * scale).any() for own, scale in zip(_statistics(module), scales, strict=True)):
        return True
    module.load_state_dict(loaded)
    return False


def _report(student: PolicyModule, wanted: Tree, episodes: Episodes) -> None:
    share = distilling.agreement(student, wanted, episodes, _CLOSE)
    advice = "" if share >= _ENOUGH else " Raise warm_start.updates, or give it what its source sees and remembers."
    message = "The distilled policy acts as its source at %.0f%% of new steps.%s"
    log.log(logging.WARNING if advice else logging.INFO, message, 100 * share, advice)


def _check_spaces(theirs: Spaces, ours: Spaces, saved: PolicyFile) -> None:
    """Actions may have other bounds, as those of a dataset and of its env do."""
    forms = [
        tree_map(lambda leaf: (action_kind(leaf).split()[-1], leaf.shape), space_tree(s.action)) for s in (theirs, ours)
    ]
    if forms[0] != forms[1] or not dataclasses.replace(theirs, action=ours.action).fits(ours):
        raise UserError(f"{saved.path} is for {theirs}, but this env has {ours}.")


def _differences(module: PolicyModule, saved: PolicyFile, name: str) -> list[str]:
    """What gives a weight another effect here than it had there."""
    config, connectors = module.config, [part.plugin.name for part in module.config.connector]
    own = flattened(typed.to_dict(config)) | {"model": config.model.plugin.name, "connector": connectors}
    theirs = {kind: saved.outline(name)[kind] for kind in ("model", "connector")}
    theirs |= saved.settings(name, [key for key in shaping_keys(config) if not key.startswith("algorithm.")])
    differing = [key for key, value in theirs.items() if own.get(key, value) != value]
    return differing + ["action space"] * (module.spaces.action != saved.spaces(name).action)


def _load(module: PolicyModule, saved: PolicyFile, name: str) -> bool:
    """Each network, connector or set of statistics whose shapes all fit. Returns whether nothing is left to check."""
    weights = saved.weights[name]
    own, theirs = _parts(module.state_dict()), _parts(weights)
    fitting = [part for part in own if own[part] == theirs.get(part)]
    is_same = saved.outline(name)["algorithm"] == module.config.algorithm.plugin.name
    if not is_same and _REWARD_SCALE in fitting:
        fitting.remove(_REWARD_SCALE)  # it tells of another's discount and early failures, and would drown the rewards
    module.load_state_dict({key: weights[key] for part in fitting for key in own[part]}, strict=False)
    fresh, left = (
        [part.removeprefix("algorithm.") for part in parts if part not in fitting and part.startswith("algorithm.")]
        for parts in (own, theirs)
    )
    if fresh or left:
        listings = (", ".join(parts) or "nothing" for parts in (left, fresh))
        log.info("Not loaded from %s: %s. Starting afresh: %s.", saved.path, *listings)
    return is_same and len(fitting) == len(own) == len(theirs)


def _parts(weights: Mapping[str, object]) -> dict[str, dict[str, object]]:
    parts: dict[str, dict[str, object]] = {}
    for key, value in weights.items():
        if not key.startswith("hyperparameters."):
            parts.setdefault(".".join(key.split(".")[:2]), {})[key] = getattr(value, "shape", None)
    return parts


def _take_statistics(module: PolicyModule, episodes: Episodes) -> None:
    pipeline, tensors, own = module.pipeline, module.accelerator.tensors, distilling.as_its_own(module, episodes)
    pipeline.prime(own, tensors)
    pipeline.observe(own, tensors)
    pipeline.catch_up(own, tensors)


def _played(
    config: Config, roster: Roster, teachers: Mapping[str, PolicyModule], env: EnvSource, accelerator: Accelerator
) -> Iterator[dict[str, Episodes]]:
    """The teachers' episodes, then the students' in each later round, and one more round of theirs to judge them by."""
    if hasattr(env, "reserve") and env.only_one:  # type: ignore[attr-defined]
        raise UserError(f"Distilling needs a second {env.name}. Start from a run of the same algorithm and model.")
    steps, horizon = -(-config.warm_start.env_steps // distilling.ROUNDS), config.value("runner.horizon")
    count = getattr(env, "num_envs", None) or min(16, max(1, steps // (horizon or env.time_limit or 250)))
    for number in range(distilling.ROUNDS + 1):
        players = {**roster.modules, **(teachers if number == 0 else {})}
        # Exploring shows it how to recover, and acting greedily shows where its own errors lead.
        settings = SamplerSettings(
            num_envs=count, explore=number % 2 == 1 and number < distilling.ROUNDS, horizon=horizon, stream=number
        )
        sampler = Sampler(env, players, roster.lineup, settings, accelerator)
        with contextlib.closing(sampler.envs):
            sampler.reset(derive_seed(config.seed, "warm start", number))
            played = dict(sampler.sample(max(2, steps // count)).episodes)
        for name, episodes in played.items():
            actions = accelerator.on_arrays(players[name].pipeline.to_env, episodes.columns["actions"])
            played[name] = dataclasses.replace(episodes, columns=episodes.columns | {"actions": actions})
        yield played


def _logged(config: Config, roster: Roster) -> Iterator[dict[str, Episodes]]:
    ((name, student),) = roster.modules.items()
    dataset = Dataset(config.dataset, spaces=student.spaces, plugins=config.plugins)
    episodes, rounds = sample_episodes(dataset, student.spaces, config.warm_start.env_steps), distilling.ROUNDS + 1
    for number in range(rounds):
        yield {name: episodes.select(slice(number % len(episodes), None, rounds))}
