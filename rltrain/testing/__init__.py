"""Conformance checks for plugins. Each takes an option's name and any overrides, and raises `AssertionError`.

def test_my_buffer():
    rltrain.testing.check_buffer("mine", ["plugins=[my_plugin.py]"])
"""

from rltrain.testing.algorithms import check_algorithm
from rltrain.testing.buffers import check_buffer
from rltrain.testing.networks import check_connector, check_model
from rltrain.testing.runners import check_runner

__all__ = ["check_algorithm", "check_buffer", "check_connector", "check_model", "check_runner"]
