"""Try an env with random actions, without training. Exits with 1 if training would fail or be wrong."""

import argparse
import contextlib
import json
import sys
import textwrap
from typing import TYPE_CHECKING, Any

from rltrain.commands.options import add_trust
from rltrain.config import compose, typed
from rltrain.config.arguments import expand
from rltrain.errors import UserError
from rltrain.persistence.trust import trusting

if TYPE_CHECKING:
    from rltrain.testing.env_check import Verdict


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="rltrain check", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="those of training: a YAML file, or such as env.id=maze.py:Maze")
    parser.add_argument("--steps", type=int, default=10_000, help="the most env steps to play (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=6, help="about the longest to play (default: %(default)s)")
    parser.add_argument("--timeout", type=float, help="give up after this many seconds (default: 10 times --seconds)")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    add_trust(parser)
    options = parser.parse_intermixed_args(arguments)
    timeout = 10 * options.seconds if options.timeout is None else options.timeout
    if options.steps < 1 or not (0 < options.seconds < 1e6 and 0 < timeout < 1e7):
        raise UserError("--steps, --seconds and --timeout must be above 0, and the times no more than a few days.")
    with trusting(options.trust), contextlib.redirect_stdout(sys.stderr):  # an env may print
        from rltrain.persistence.saved_run import settings_to_repeat
        from rltrain.testing.env_check import check_env

        lines = map(compose.without_secrets, expand(options.overrides, settings_to_repeat))
        config = typed.from_composed(compose.compose(list(lines)))
        verdict = check_env(config, steps=options.steps, seconds=options.seconds, timeout=timeout)
    problems = {"ok": not verdict.errors, "errors": verdict.errors, "warnings": verdict.warnings}
    print(json.dumps(verdict.facts | problems) if options.json else _report(verdict))
    if verdict.errors:
        sys.exit(1)


def _report(verdict: Verdict) -> str:
    facts = verdict.facts
    rows, policies = [("env", facts["env"])], facts.get("policies", {})
    for name, policy in policies.items():
        rows += [("policy", name)] * (len(policies) > 1) + _policy_rows(policy)
    if "env_steps" in facts:
        rows.append(("speed", f"{facts['steps_per_second']:,.0f} steps a second, over {facts['env_steps']:,} steps"))
    rows += [(name, facts[name]) for name in ("seeding", "resume") if name in facts]
    problems = [*(f"Error: {text}" for text in verdict.errors), *(f"Warning: {text}" for text in verdict.warnings)]
    wrapped = [
        textwrap.fill(text, 120, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        for text in problems
    ]
    return "\n".join([*(f"{name:<15}{text}" for name, text in rows), "", *(wrapped or ["No problem was found."])])


def _policy_rows(policy: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [(name.replace("_space", "s"), _brief(policy[name])) for name in ("action_space", "observation_space")]
    for label, name in (("values seen", "observations"), ("rewards", "rewards")):
        rows += [(label, "{:.4g} to {:.4g}".format(*policy[name]))] if policy[name] else []
    rows.append(("episodes", f"{policy['episodes']:,} ended, {policy['terminations']:,} of them by termination"))
    for label, name in (("length", "length"), ("random return", "return")):
        if policy[name]:
            rows.append((label, "{mean:.4g} on average, {min:.4g} to {max:.4g}".format(**policy[name])))
    return rows


def _brief(space: str) -> str:
    return textwrap.shorten(space, 105, placeholder=" ...")
