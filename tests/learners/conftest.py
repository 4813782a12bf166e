import pytest

from built_ins.runners.conftest import cluster, own_ray  # noqa: F401
from learners.forking import Forks
from rltrain.training.crew import hosts
from rltrain.training.crew.likeness import Likeness


@pytest.fixture
def forked(monkeypatch, tmp_path):
    monkeypatch.setattr(hosts, "_Followers", Forks)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture
def unlike(monkeypatch):
    """The tensors in which learners have differed after any iteration, before anything made them alike."""
    found, settle = set(), Likeness.settle

    def spy(self, digests):
        found.update(name for name in digests[0] if any(other[name] != digests[0][name] for other in digests))
        settle(self, digests)

    monkeypatch.setattr(Likeness, "settle", spy)
    return found
