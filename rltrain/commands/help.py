"""`rltrain --help`. Alone it imports no plugin's code; with overrides it shows the selected parts' settings too."""

import dataclasses
import json
import textwrap
from typing import Any

from omegaconf import OmegaConf

from rltrain.commands import COMMANDS
from rltrain.config import arguments, compose, typed
from rltrain.config.registry import LIST_KINDS, SINGLE_KINDS
from rltrain.config.schema import Settings
from rltrain.config.sweepers import SearchConfig

_USAGE = """\
rltrain trains reinforcement-learning policies. Bare, it trains PPO on CartPole-v1.

  rltrain env.id=Acrobot-v1 stop.env_steps=300000    change settings
  rltrain experiment=ppo_tictactoe                   use a preset
  rltrain my.yaml seed=1                             train from a file
  rltrain -m seed=0,1,2                              sweep
  rltrain hydra/sweeper=halving --help               show a search's settings; also pbt and optuna
  rltrain algorithm=ppo --help                       show the selected parts' settings too
  rltrain --hydra-help                               show Hydra's own flags
"""


def main(overrides: list[str]) -> None:
    overrides = arguments.expand(overrides)
    registry = compose.prepare(overrides)
    composed = compose.compose(overrides) if overrides else None
    config = typed.from_composed(composed) if composed else None
    print(_USAGE + "\nCommands (each has its own --help)")
    for command, summary in COMMANDS.items():
        print(f"  {command:<12}{summary}")
    print(f"\nGroups (these take a list, as in connector=[a,b]: {', '.join(LIST_KINDS)})")
    for kind in (*SINGLE_KINDS, *LIST_KINDS, "experiment"):
        names = ", ".join(plugin.name for plugin in registry.options(kind)) or "(none installed)"
        print(textwrap.fill(names, 120, initial_indent=f"  {kind:<12}", subsequent_indent=" " * 14))
    print("\nSettings")
    _describe(config or Settings(), "", Settings)
    if config:
        print("\nSome defaults change with the env and the budget. A run's config.yaml shows what was chosen.")
    for part in config.parts if config else ():
        print(f"\n{part}")
        _describe(part.config, part.plugin.prefix, part.config)
    if composed and isinstance(search := OmegaConf.to_object(composed.hydra.sweeper), SearchConfig):
        print(f"\nhydra/sweeper={search._method_}")
        _describe(search, "hydra.sweeper.", search)


def _describe(config: Any, prefix: str, schema: Any) -> None:
    for field in dataclasses.fields(schema):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            _describe(value, f"{prefix}{field.name}.", value)
        elif not field.name.startswith("_") and field.name != "defaults":  # those are Hydra's
            shown = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
            choices = field.metadata.get("choices")
            text = field.metadata.get("help", "") + (f" ({', '.join(choices)})" if choices else "")
            print(f"  {f'{prefix}{field.name}={shown}':<38} {text}".rstrip())
