"""Refuses a combination of parts that cannot work, and names the ones that would."""

from collections.abc import Iterable

from rltrain.config.registry import Plugin, Registry
from rltrain.config.schema import Config
from rltrain.errors import UserError


def check_needs(config: Config) -> None:
    given = {gift for part in config.parts for gift in part.plugin.gives}
    for part in config.parts:
        for need in (need for need in part.plugin.needs if need not in given):
            givers = [plugin for plugin in Registry(config.plugins).options() if need in plugin.gives]
            kinds = {plugin.kind for plugin in givers}
            instead = " or ".join(str(other) for other in config.parts if other.plugin.kind in kinds) or "this config"
            raise UserError(f"{part} needs {need}, which {instead} does not give. {_use(givers)}")


def check_actions(config: Config, kind: str, space: object) -> None:
    for part in config.parts:
        if part.plugin.actions is not None and kind not in part.plugin.actions:
            options = Registry(config.plugins).options(part.plugin.kind)
            takers = [plugin for plugin in options if plugin.actions is None or kind in plugin.actions]
            raise UserError(
                f"{part} takes {' or '.join(part.plugin.actions)} actions, but the action space is {space} ({kind}). "
                f"{_use(takers)}"
            )


def _use(plugins: Iterable[Plugin]) -> str:
    options = " or ".join(f"{plugin.kind}={plugin.name}" for plugin in plugins)
    return f"Use {options}." if options else "No installed plugin does."
