"""What the commands say besides their results."""

import contextlib
import logging
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator

from rltrain.errors import UserError


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr, nolock=True)


def command_line(*arguments: object) -> str:
    """One that can be pasted into this system's shell."""
    words = ["rltrain", *map(str, arguments)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def show_notices() -> None:
    log = logging.getLogger("rltrain")
    if not log.handlers:
        log.addHandler(_AboveProgressBar())
        log.setLevel(logging.INFO)
        log.propagate = False


@contextlib.contextmanager
def report_errors() -> Iterator[None]:
    """The user's mistakes get a message. Everything else, such as an error in their env, keeps its traceback."""
    show_notices()
    try:
        yield
    except UserError as error:
        sys.exit(f"rltrain: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
