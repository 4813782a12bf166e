"""The estimate for a saved run or a rule."""

from rltrain.accelerate import Accelerator
from rltrain.datasets.dataset import Dataset
from rltrain.datasets.summary import Summary
from rltrain.episodes.columnar import DEFAULT_POLICY
from rltrain.errors import UserError
from rltrain.estimation.estimator import Estimator
from rltrain.persistence.rule_run import RuleRun
from rltrain.persistence.saved_run import SavedRun
from rltrain.policy.module import PolicyModule
from rltrain.policy.rule import Rule
from rltrain.spaces import Spaces


def estimate(run: SavedRun | RuleRun, *, with_env: bool) -> dict[str, float]:
    """An env is opened only `with_env`, for its spaces and its time limit."""
    config, is_rule = run.config, isinstance(run, RuleRun)
    time_limit = run.env_source().time_limit if with_env else None
    module: PolicyModule | None = None
    if with_env or not is_rule:
        if run.lineup.multi_agent:
            raise UserError("A dataset holds the steps of one agent, and this policy is for several.")
        module = run.modules[run.lineup.seatings[0][None]]
    dataset = Dataset(
        config.dataset, spaces=module.spaces if module else None, time_limit=time_limit, plugins=config.plugins
    )
    pieces = dataset.survey(summary := Summary())
    if module is None:
        assert isinstance(run, RuleRun)
        for _ in pieces:  # only the whole of the data shows its spaces
            pass
        spaces, pieces = dataset.spaces or Spaces(*summary.spaces(config.dataset)), iter(dataset)
        clips = bool(dataset.spaces or config.dataset.action_bounds)
        module = Rule(DEFAULT_POLICY, run.reference, config, spaces, Accelerator(compile=False), clips=clips)
    gamma = module.gamma if config.eval.gamma is None and not is_rule else config.eval.gamma
    return Estimator(pieces, module.spaces, gamma, config.seed).estimate(module)
