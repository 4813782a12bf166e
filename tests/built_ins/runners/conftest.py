import json
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def own_ray():
    """Keeps Ray's files and token apart from the user's. The folder's name is short, since it holds sockets."""
    pytest.importorskip("ray")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        yield


@pytest.fixture(scope="session")
def cluster(own_ray):
    command = [sys.executable, "-P", Path(__file__).with_name("two_nodes.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        yield json.loads(next(line for line in process.stdout if line.startswith(b"{")))


@pytest.fixture(params=["subprocess", pytest.param("ray", marks=pytest.mark.slow)])
def runner(request):
    """The overrides that select it."""
    if request.param == "subprocess":
        return ["runner=subprocess"]
    return ["runner=ray", f"runner.address={request.getfixturevalue('cluster')['address']}"]
