import json
import shutil
import tarfile
from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(scope="session", params=RELEASES, ids=lambda path: path.name.partition(".")[0])
def unpacked(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def stored(unpacked, tmp_path, monkeypatch):
    """Works in a copy of what a release stored, and gives what that release then did with it."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())
