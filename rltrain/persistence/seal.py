"""A seal goes with each stored config. It says which source files the config means, and who has written it."""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rltrain.config import references
from rltrain.config.typed import LOCAL_CODE
from rltrain.errors import UserError
from rltrain.persistence import named_code, provenance, sources, trust
from rltrain.persistence.sources import Source, Sources

SEAL_KEY = "seal"


def make(values: Mapping[str, Any], copies: Sources, **facts: Any) -> dict[str, Any]:
    """The facts have a signature of their own, which outlasts an edit of the config."""
    facts |= {"sources": copies}
    return {"facts": facts, "facts_signature": trust.sign(facts), "signature": trust.sign([values, facts])}


class Seal:
    """Of the config `values` in `file`, which lies in the run `directory` unless it has been taken from there."""

    def __init__(self, stored: Any, values: Mapping[str, Any], file: Path, directory: Path) -> None:
        self._file, self._directory = file, directory
        self.facts: dict[str, Any] = stored["facts"] if stored else {}
        self.sources: Sources = self.facts["sources"] if stored else _unsealed_sources(directory)
        self.has_own_facts = bool(stored) and trust.is_own(self.facts, stored["facts_signature"])
        self._is_own = bool(stored) and trust.is_own([values, self.facts], stored["signature"])

    def admit(
        self, values: Mapping[str, Any], *, used: Collection[str] | None = None, pinned: Collection[str] = ()
    ) -> dict[str, Any]:
        """`values`, once there is consent to what they name, with a copy in the place of each file that is gone.

        The `pinned` files must be as they were, so a copy also takes the place of one that has been edited.
        """
        in_effect = {key: value for key, value in values.items() if used is None or key in used}
        named = {match[1] for _, text in references.strings(in_effect) if (match := LOCAL_CODE.fullmatch(text))}
        modules = [text for path, text in references.strings(in_effect) if _names_a_module(path, text)]
        if not self._is_own:
            trust.require(self._file, named_code.in_config(values, used))
        if not (named or modules):
            return dict(values)
        gone = {file: self._original(file) for file in named if not Path(file).exists()}
        replaced = {file: self._copy_of(original) for file, original in gone.items() if original}
        for file in (file for file in pinned if file in self.sources and Path(file).exists()):
            if sources.digest(Path(file)) != self.sources[file]["sha256"]:
                replaced[file] = self._copy_of(file, edited=True, named=file in named)
        folders = [self._folder_of(file, source) for file, source in self.sources.items()]
        if replaced or any(folder.is_relative_to(self._directory) for folder in filter(None, folders)):
            trust.require(self._file, list(map(str, sources.altered(self._directory, self.sources))))
        for folder in (str(folder) for folder in folders if folder and str(folder) not in sys.path):
            sys.path.append(folder)

        def relocated(_: references.KeyPath, text: str) -> str:
            match = LOCAL_CODE.fullmatch(text)
            return f"{replaced[match[1]]}{match[2] or ''}" if match and match[1] in replaced else text

        return references.map_strings(relocated, dict(values))

    def _original(self, file: str) -> str | None:
        """A config may name a copy already, in the place where its run was then."""
        copied = (name for name, source in self.sources.items() if Path(file).as_posix().endswith(f"/{source['copy']}"))
        return file if file in self.sources else next(copied, None)

    def _copy_of(self, file: str, *, edited: bool = False, named: bool = True) -> Path:
        """A module is imported by its name, so no copy can be made to come before it."""
        source = self.sources[file]
        copy = self._directory / (source["copy"] or "")
        if named and copy.is_file() and (not edited or sources.digest(copy) == source["sha256"]):
            return copy
        where = f" Its copy is {copy}." if copy.is_file() else ""
        raise UserError(
            f"{self._file} needs {file}, which {'has been edited since' if edited else 'is gone'}.{where} Put it back, "
            "or name the code to use: plugins=[...], or env.id=... for an env."
        )

    def _folder_of(self, file: str, source: Source) -> Path | None:
        """Where a local module is found now, whatever the working directory."""
        if not (self._is_own or trust.is_given()):
            return None
        if Path(file).exists():
            return Path(source["root"])
        return self._directory.joinpath(*Path(source["copy"]).parts[:2]) if source["copy"] else None


def _names_a_module(path: references.KeyPath, text: str) -> bool:
    return path[0] == "plugins" or (path[0] != "device" and named_code.IN_MODULE.fullmatch(text) is not None)


def _unsealed_sources(directory: Path) -> Sources:
    """Version 1 listed its copies in `run.json`."""
    found: Sources = {}
    for file, copy in (provenance.read(directory) or {}).get("sources", {}).items():
        root = Path(file).parents[len(Path(copy).parts) - 3]
        found[file] = Source(root=str(root), copy=copy, sha256=sources.digest(directory / copy))
    return found
