"""The `rltrain` command."""

import atexit
import gc
import importlib
import sys

from rltrain.commands import COMMANDS
from rltrain.errors import unknown
from rltrain.support.console import report_errors
from rltrain.support.signals import leave, on_stop_signals


def main() -> None:
    # Importing torch makes a great many lasting objects. Scanning them again and again costs a third of a second.
    gc.set_threshold(50_000)
    # So does collecting them at exit. But Triton, which exporting imports, reports its objects as leaks if they stay.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    arguments = sys.argv[1:]
    command = "train"
    with report_errors():
        if arguments and arguments[0] == "--trust":
            arguments = [*arguments[1:], "--trust"]
        if arguments and arguments[0].isalpha():
            command, *arguments = arguments
            if command not in (*COMMANDS, "train"):
                raise unknown("command", command, COMMANDS, hint="To train, give overrides such as algorithm=ppo.")
        if command == "train" and {"-h", "--help"} & set(arguments):
            command, arguments = "help", [argument for argument in arguments if not argument.startswith("-")]
        module = importlib.import_module(f"rltrain.commands.{command}")
        # SIGTERM then unwinds as Ctrl-C does, which removes partial files.
        with on_stop_signals(leave):
            module.main(arguments)
