"""The two Ray actors: thin shells around `workers`, which take and give bytes.

They are pickled by value and import inside their methods, so that a node with another version of
this package, or with none, can still say so.
"""

import gc
import os
import sys
from contextlib import nullcontext


class NodeProbe:
    """Runs on each node: reports its devices, and answers pings while the node lives."""

    def ping(self) -> None:
        return None

    def version(self) -> str | None:
        try:
            from workers import __version__
        except ImportError:
            return None
        return __version__

    def describe(self, node: str, backends: list[str]) -> bytes:
        """An encoded `NodeDescription`."""
        from msgspec import msgpack

        from workers.backends import find_kind
        from workers.node import describe_node

        report = describe_node(node, backends)
        kinds = {device.kind: find_kind(device.kind) for device in report.devices}
        visible = {name: self.getenv(kind.selector) for name, kind in kinds.items()}
        return msgpack.encode((report, kinds, visible))

    def getenv(self, name: str | None) -> str:
        return os.environ.get(name or "", "")


class WorkerActor(NodeProbe):
    """Hosts the `Worker` of one device."""

    def open(self, device: bytes, setup: bytes, home: tuple[str, str] | None) -> None:
        """Starts the worker. On a private Ray, `home` is the driver's folder and package root."""
        gc.set_threshold(50_000)  # Each collection would go through all that Ray has imported.
        if home:
            os.chdir(home[0])
            sys.path.append(home[1])
        from msgspec import msgpack

        from workers.model.device import Device
        from workers.model.job import Job, Settings
        from workers.model.kernel import Kernel
        from workers.sandbox.spawning import early_server

        described = msgpack.decode(device, type=Device)
        kernels, settings, early = msgpack.decode(setup, type=tuple[list[Kernel], Settings, bool])
        with early_server() if early and described.kind == "cpu" else nullcontext():
            from workers.worker import Worker

            self._worker = Worker(described, kernels, settings)
        self._worker.wait_until_up()
        self._decode, self._encode = msgpack.Decoder(Job).decode, msgpack.encode

    def run(self, job: bytes) -> bytes:
        return self._encode(self._worker.run(self._decode(job)))

    def close(self) -> None:
        self._worker.close()
