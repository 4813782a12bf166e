"""Single overrides, as Hydra parses them."""

import re
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import OverrideParseException
from omegaconf import OmegaConf

from rltrain.config import references
from rltrain.errors import UserError


def parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read '{override}': {str(error).splitlines()[0]}. An override is key=value; "
            "a value with special characters needs quotes of its own, as in \"key='a b'\"."
        ) from None


def task_overrides(hydra_node: Any) -> list[str]:
    """As they were typed. Reading them from Hydra's config in the usual way would fill in their references."""
    return cast(list[str], OmegaConf.to_container(hydra_node.overrides.task, resolve=False))


def without_secrets(line: str) -> str:
    """An argument of a command, with references in place of the secrets that are typed out in it."""
    try:
        override = parse(line)
    except UserError:
        return line
    for path, text in references.strings([{override.key_or_group: value} for value in values_of(override)]):
        path = (*override.key_or_group.split("."), *path[2:])
        if (safe := references.concealed(path, text)) != text:
            escaped = re.search("".join(rf"\\?{re.escape(character)}" for character in text), line)
            if escaped:
                line = line.replace(escaped[0], safe if escaped[0] == text else _escaped(safe))
    return line


def _escaped(text: str) -> str:
    return re.sub(r"(\$\{[^}]*\})|([=,()\[\] ])", lambda found: found[1] or f"\\{found[2]}", text)


def values_of(override: Override) -> list[Any]:
    if override.is_discrete_sweep():
        return list(override.sweep_iterator())
    return [] if override.is_sweep_override() else [override.value()]
