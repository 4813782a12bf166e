"""List every option of every group, with its package."""

import argparse

from rltrain.config.compose import prepare
from rltrain.config.registry import KINDS


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="rltrain plugins", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="plugins=[FILE]", help="local files to include")
    registry = prepare(parser.parse_args(arguments).overrides)
    options = sorted(registry.options(), key=lambda plugin: (*KINDS, plugin.kind).index(plugin.kind))
    rows = [("kind", "name", "package"), *((plugin.kind, plugin.name, plugin.package) for plugin in options)]
    width = max(len(name) for _, name, _ in rows)
    for kind, name, package in rows:
        print(f"{kind:<11} {name:<{width}}  {package}")
    for package, error in registry.broken.items():
        print(f"{package} failed to import: {error}")
