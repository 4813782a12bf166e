"""What the commands that open runs share."""

import argparse


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust", action="store_true", help="let somebody else's run use the code that it names")
