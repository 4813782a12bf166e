"""Errors that the user can fix. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

__all__ = ["NonFiniteError", "UserError", "install_hint", "require", "unknown"]


class UserError(ValueError):
    """Bad input. The message names the cause and the fix."""


class NonFiniteError(UserError):
    """A NaN or an infinity came from the env or from a loss."""


def unknown(what: str, name: str, choices: Iterable[str], *, hint: str = "") -> UserError:
    """The error for a misspelt name: it gives the nearest choice, and all of them where they are few."""
    by_lower = {choice.lower(): choice for choice in choices}
    message = f"Unknown {what} '{name}'."
    for nearest in difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5):
        message += f" Did you mean '{by_lower[nearest]}'?"
    if 0 < len(by_lower) <= 12:
        message += f" Choices: {', '.join(sorted(by_lower.values()))}."
    return UserError(f"{message} {hint}".strip())


def install_hint(extra: str) -> str:
    """A sentence that says how to install this extra."""
    return f'In a clone of rltrain, run: pip install ".[{extra}]"'


def require(module: str, *, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs '{error.name}', which is not installed. {install_hint(extra)}") from error
