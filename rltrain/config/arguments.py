"""Brings every way of stating a run down to overrides: files, dicts, Hydra's flags, and parts named by their file."""

import argparse
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from rltrain.config import plain_files
from rltrain.config.overrides import parse, values_of
from rltrain.config.registry import LIST_KINDS, SINGLE_KINDS, plugin_entry
from rltrain.errors import UserError

Argument = str | os.PathLike[str] | Mapping[str, Any]
CONFIG_DIR = "--config-dir"

_GROUPS = ("experiment", *SINGLE_KINDS, *LIST_KINDS)
_BARE = re.compile(r"[A-Za-z_][\w/-]*")
_KEYWORDS = ("null", "true", "false", "inf", "nan")


def expand(arguments: Sequence[Argument], open_run: Callable[[Path], Mapping[str, Any]] | None = None) -> list[str]:
    """Later arguments win. `open_run` gives the settings of a run's own `config.yaml`."""
    lines: list[str] = []
    rest: list[str] = []
    for argument in _without_config_flags(arguments):
        if isinstance(argument, Mapping):
            lines = _laid_over(lines, _lines(plain_files.read(argument, None)))
        elif is_file(argument):
            lines = _laid_over(lines, _lines(_read(Path(argument).expanduser().resolve(), open_run)))
        else:
            rest.append(os.fspath(argument))
    return with_named_parts(_laid_over(lines, rest))


def is_file(argument: str | os.PathLike[str]) -> bool:
    text = os.fspath(argument)
    return text.lower().endswith(plain_files.SUFFIXES) and ("=" not in text or os.path.isfile(text))


def is_override(argument: str) -> bool:
    return argument.startswith("~") or ("=" in argument and not argument.startswith("-"))


def _read(file: Path, open_run: Callable[[Path], Mapping[str, Any]] | None) -> plain_files.Written:
    if not (
        file.name == "config.yaml" and (file.with_name("run.json").exists() or file.with_name("policy.zip").exists())
    ):
        values = plain_files.load(file)
        if "seal" not in values:
            return plain_files.read(values, file.parent, including=(file,))
    if open_run is None:
        raise UserError(f"{file} is a run's own config, which only training can repeat. Give its settings instead.")
    return plain_files.read(open_run(file), None)


def _without_config_flags(arguments: Sequence[Argument]) -> list[Argument]:
    """Hydra would look for the primary config among rltrain's own first, and replace all of it if it found another."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("dir", "path", "name"):
        parser.add_argument(f"--config-{name}", f"-c{name[0]}", action="append" if name == "dir" else "store")
    if not any(isinstance(item, str) and item.startswith(("--config-", "-cd", "-cp", "-cn")) for item in arguments):
        return list(arguments)
    flags, rest = parser.parse_known_args([item for item in arguments if isinstance(item, str)])
    folders = [
        Path(folder).expanduser().resolve() for folder in filter(None, [flags.config_path, *(flags.config_dir or ())])
    ]
    for folder in (folder for folder in folders if not folder.is_dir()):
        raise UserError(
            f"There is no folder {folder}. --config-dir and --config-path count from the working directory."
        )
    primary: list[Argument] = []
    if name := flags.config_name or (flags.config_path and "config"):
        names = [name] if is_file(name) else [name + suffix for suffix in plain_files.SUFFIXES]
        candidates = [folder / name for folder in folders or [Path()] for name in names]
        found = [path for path in candidates if path.is_file()]
        primary += found[:1] or candidates[: bool(folders) or name != "config"]
    elif not any("=" in item and item.lstrip("+").partition("=")[0] in _GROUPS for item in rest):
        for file in (folder / "config.yaml" for folder in folders if (folder / "config.yaml").is_file()):
            logging.getLogger("rltrain").warning("%s is not used. To train from it, add --config-name config.", file)
    others = [item for item in arguments if not isinstance(item, str)]
    return [*primary, *others, *rest, *(f"{CONFIG_DIR}={folder}" for folder in folders)]


def _lines(written: plain_files.Written) -> list[str]:
    selections = [f"{group}={literal(names)}" for group, names in written.selections.items()]
    return selections + [line for key, value in written.settings.items() for line in _assignments(key, value)]


def _assignments(key: str, value: Any) -> Iterator[str]:
    """Down to the settings. What one of them holds, such as a schedule, is a value."""
    group, depth = key.partition(".")[0], key.count(".")
    if isinstance(value, dict) and depth < (2 if group in (*LIST_KINDS, "hydra") else 1):
        for name, item in value.items():
            yield from _assignments(f"{key}.{name}", item)
    elif not re.fullmatch(r"[\w.-]+", key):
        raise UserError(f"'{key}' is no setting's name. Write each as `name: value`, with a space after the colon.")
    elif value != {}:
        yield f"{'++' * (group == 'hydra' and isinstance(value, dict))}{key}={literal(value)}"


def literal(value: Any) -> str:
    if isinstance(value, dict):
        keys = (re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", str(key)) for key in value)
        return "{" + ",".join(f"{key}:{literal(item)}" for key, item in zip(keys, value.values(), strict=True)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(literal, value))}]"
    if isinstance(value, str):
        bare = _BARE.fullmatch(value) and value.isascii() and value.lower() not in _KEYWORDS
        return value if bare else QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else repr(value).lower()


def _laid_over(earlier: list[str], later: list[str]) -> list[str]:
    """A sweep must not meet its key twice, and an option that is no longer listed has no settings."""
    if not earlier:
        return later
    given = {override.key_or_group: values_of(override) for override in map(parse, filter(is_override, later))}

    def stays(line: str) -> bool:
        key = parse(line).key_or_group
        kind, _, rest = key.partition(".")
        if kind in LIST_KINDS and rest and kind in given:
            return all(
                any(str(name).rpartition(":")[2] == rest.partition(".")[0] for name in names) for names in given[kind]
            )
        return key not in given or any(isinstance(value, dict) for value in given[key])

    return [*filter(stays, earlier), *later]


def with_named_parts(lines: Sequence[str], plugins: Sequence[str] = ()) -> list[str]:
    """`algorithm=mine.py:Mine` becomes `algorithm=Mine`, and an entry of `plugins` that says where that is."""
    entries: list[str] = []

    def short(kind: str, value: Any) -> Any:
        if isinstance(value, list):
            return [short(kind, item) for item in value]
        if isinstance(value, str) and value.endswith(".py"):
            raise UserError(f"{kind}={value} names a file. Add the class in it, as in {value}:Name.")
        if not (isinstance(value, str) and ":" in value):
            return value
        entries.append(plugin_entry(kind, value))
        return value.rpartition(":")[2]

    result = []
    for line in lines:
        kind = line.partition("=")[0]
        if kind == "env" and not all(str(value).isidentifier() for value in values_of(parse(line))):
            line = f"env.id={line.partition('=')[2]}"  # an env's own id or class, where its kind is asked for
        elif kind in SINGLE_KINDS + LIST_KINDS and (":" in line or ".py" in line):
            line = f"{kind}={','.join(literal(short(kind, value)) for value in values_of(parse(line)))}"
        result.append("experiment" + line.removeprefix("+experiment") if kind == "+experiment" else line)
    if not entries:
        return result
    listed = [parse(line).value() for line in result if line.startswith("plugins=")]
    together = dict.fromkeys([*(listed[-1] if listed else plugins), *entries])  # type: ignore[misc]
    return [*(line for line in result if not line.startswith("plugins=")), f"plugins={literal(list(together))}"]
