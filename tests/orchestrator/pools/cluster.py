"""A loopback cluster whose nodes a test can add, freeze and kill."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from orchestrator.pools.addresses import make_socket_folder


class Node:
    def __init__(self, name, daemons):
        self.name = name
        self._daemons = [psutil.Process(pid) for pid in daemons]

    def processes(self):
        found = []
        for daemon in self._daemons:
            with suppress(psutil.NoSuchProcess):
                found += [daemon, *daemon.children(recursive=True)]
        return found

    def workers(self):
        return [process for process in self.processes() if "ray::WorkerActor" in title(process)]

    def signal(self, number):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)


class Cluster:
    def __init__(self, launcher=()):
        self._folder = make_socket_folder()
        self.address = None
        self.nodes = {}
        self.env = os.environ | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": self._folder,
        }
        self._host = subprocess.Popen(
            [*launcher, sys.executable, "-P", Path(__file__).with_name("cluster_host.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.env,
            text=True,
            cwd=self._folder,
        )

    def add(self, name, **options):
        """The first node is the head. Each node has a cache of its own, as on its own disk.

        With `hidden`, the node has a mount namespace in which that folder is its own, and empty.
        """
        env = {"NODE": name, "ORCHESTRATE_CACHE": f"{self._folder}/{name}"} | options.pop("env", {})
        self._host.stdin.write(json.dumps({"node_name": name, "env": env, **options}) + "\n")
        self._host.stdin.flush()
        answer = json.loads(self._host.stdout.readline())
        self.address = answer["address"]
        self.nodes[name] = Node(name, answer["daemons"])
        return self.nodes[name]

    def close(self):
        self._host.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


def title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""
