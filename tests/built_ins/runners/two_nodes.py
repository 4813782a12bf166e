"""Runs a Ray cluster of two nodes on loopback until its input closes."""

import json
import sys

import ray
from ray.cluster_utils import Cluster

from rltrain_plugins.runners.ray import on_loopback

with on_loopback(ray):
    cluster = Cluster()
    quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    cluster.add_node(num_cpus=1, include_dashboard=False, _system_config=quick_to_notice)
    second = cluster.add_node(num_cpus=1)
    raylet = second.all_processes["raylet"][0].process.pid
    print(json.dumps({"address": cluster.address, "second_raylet": raylet}), flush=True)
    sys.stdin.read()
    cluster.shutdown()
