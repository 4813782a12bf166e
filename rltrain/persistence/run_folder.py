"""Taking a folder for a run, without harm to what is there."""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from rltrain.errors import UserError
from rltrain.persistence import provenance
from rltrain.persistence.checkpoints import Checkpoints
from rltrain.persistence.layout import CONFIG_FILE, METRICS_FILE, OWN_NAMES, POLICY_FILE, SOURCES_FOLDER
from rltrain.support.console import command_line


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """The system drops this lock when its process dies, however it dies."""
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is training in {directory}. Stop it, or choose another folder.") from None
    except OSError as error:
        raise UserError(f"{directory} cannot be written ({error.strerror}). Choose another folder.") from None
    try:
        yield
    finally:
        lock.release()
        if {path.name for path in directory.iterdir()} <= {".lock"}:  # the run was refused
            with contextlib.suppress(OSError):
                (directory / ".lock").unlink(missing_ok=True)
                directory.rmdir()


def check_free(directory: Path) -> None:
    taken = [name for name in OWN_NAMES if (directory / name).exists() or (directory / name).is_symlink()]
    begun = provenance.read(directory) is not None
    if begun and CONFIG_FILE in taken:
        raise UserError(
            f"{directory} already holds a run. Continue it with `{command_line('resume', directory)}`, "
            "or choose another hydra.run.dir."
        )
    # A run that ended before it had a config has left nothing of worth.
    if taken and not (begun and POLICY_FILE not in taken and not Checkpoints(directory, keep=1).paths()):
        raise UserError(
            f"{directory} already holds {', '.join(taken)}, which a run would write. Choose another hydra.run.dir."
        )


def branch(directory: Path, checkpoint: Path) -> Path:
    """A new run beside this one, which has its past up to the checkpoint."""
    stem = f"{directory.name}-from-{checkpoint.stem.removeprefix('iteration-').lstrip('0') or 0}"
    names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
    target = next(path for path in map(directory.with_name, names) if not path.exists())
    target.mkdir()
    try:
        Checkpoints(directory, keep=1).copy(checkpoint, target)
        if (directory / SOURCES_FOLDER).is_dir():
            shutil.copytree(directory / SOURCES_FOLDER, target / SOURCES_FOLDER, symlinks=True)
        for name in (name for name in (METRICS_FILE, CONFIG_FILE) if (directory / name).is_file()):
            shutil.copyfile(directory / name, target / name)
        provenance.record(target, (provenance.read(directory) or {}).get("overrides", ()), None)
    except BaseException:
        shutil.rmtree(target)
        raise
    return target
