"""Holds a real Ray cluster on loopback for the tests, which talk to it in lines of JSON.

It is a process of its own, so that Ray's state and output stay out of pytest's.
"""

import ctypes
import json
import os
import subprocess
import sys

from orchestrator.pools.addresses import ray_environment
from workers.system.linux import adopt_orphans, end_descendants

CLONE_NEWNS = 0x20000


def hide(folder):
    """From the processes that start from now on. Earlier ones keep their namespaces."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)


def serve(answers):
    os.environ.update(ray_environment(None) | {"RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"]})
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    for unwanted in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(Node, unwanted, lambda *_, **__: None)
    cluster = Cluster(shutdown_at_exit=False)
    for line in sys.stdin:
        options = json.loads(line)
        if hidden := options.pop("hidden", None):
            hide(hidden)
        before = dict(os.environ)
        os.environ.update(options.pop("env", {}))
        resources = options.pop("resources", {}) | {"TPU": 0}
        node = cluster.add_node(resources=resources, include_dashboard=False, **options)
        os.environ.clear()
        os.environ.update(before)
        daemons = [each.process.pid for kind in node.all_processes.values() for each in kind]
        print(
            json.dumps({"address": cluster.address, "daemons": daemons}), file=answers, flush=True
        )


if __name__ == "__main__":
    adopt_orphans()
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        serve(pipe)
    finally:
        end_descendants()
