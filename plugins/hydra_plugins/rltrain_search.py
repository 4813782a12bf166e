"""rltrain's searches, in the one package that Hydra takes sweepers from. Every Hydra app imports this file."""

from typing import Any

from hydra.plugins.sweeper import Sweeper


class SearchSweeper(Sweeper):
    def __init__(self, **settings: Any) -> None:
        """The settings are read from the whole config, which `setup` gets."""

    def setup(self, **parts: Any) -> None:
        self._parts = parts

    def sweep(self, arguments: list[str]) -> None:
        from rltrain.sweeps import search

        search.run(**self._parts)
