"""Continue a run in its own directory, from its newest whole checkpoint."""

import argparse


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="rltrain resume", description=__doc__)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("overrides", nargs="*", help="such as stop.env_steps=1000000")
    options = parser.parse_args(arguments)

    from rltrain.training import resume

    print(resume(options.run, options.overrides))
