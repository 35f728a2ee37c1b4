"""Generates case data in a process that never imports the candidate.

A candidate that replaces a function of torch would otherwise change its own reference.
"""

import dataclasses
import faulthandler
import os
import pickle
import signal
import socket
import sys
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from workers.model.bound import ErrorBound
from workers.model.case import Case, Variant
from workers.model.kernel import Kernel
from workers.model.result import CaseEnded, Failed, Failure, Skipped, Verdict
from workers.ops.op import Op
from workers.ops.signature import Geometry
from workers.oracle.bounds import Expected
from workers.oracle.case_data import CaseData, reference_error
from workers.oracle.generator import InputGenerator, ReferenceCache
from workers.system import linux
from workers.system.environment import NO_GPU
from workers.system.tracebacks import RAISED

LARGE_BYTES = 2**18


class ReferenceProcess:
    """A fork of this process, which must have one thread and must not have loaded the candidate."""

    def __init__(
        self, kernel: Kernel, variant: Variant, op: Op, seed: int, references: ReferenceCache | None
    ) -> None:
        self._about = kernel, variant, op, seed, references
        self._connection, theirs = socket.socketpair()
        for end in (self._connection, theirs):
            end.settimeout(None)
        parent = os.getpid()
        if os.fork() == 0:
            try:
                self._connection.close()
                linux.die_with_parent(parent)
                self._serve(theirs)
            finally:
                os._exit(0)
        theirs.close()

    def ask(self, *request: Any) -> Any:
        """Raises `CaseEnded`."""
        try:
            _send(self._connection, [request])
            answer = _receive(self._connection)
        except (EOFError, OSError):
            message = "the process of the reference has ended, perhaps for want of memory"
            raise Failed(Failure(None, "reference", message), "error") from None
        if isinstance(answer, Verdict):
            raise (
                Failed(answer.failure, answer.observed) if answer.failure else Skipped(answer.note)
            )
        if isinstance(answer, MemoryError):
            raise answer
        return answer

    def _serve(self, connection: socket.socket) -> None:
        faulthandler.disable()
        for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT):
            signal.signal(number, signal.SIG_DFL)  # Our handlers would blame the kernel.
        os.environ.update(NO_GPU)
        np.seterr(all="ignore")
        self._tests: dict[str, Any] = {}
        while True:
            method, *arguments = _receive(connection)
            answer: Any
            try:
                answer = getattr(self, method)(*arguments)
            except CaseEnded as ended:
                answer = ended.verdict
            except MemoryError:
                answer = MemoryError()
            except RAISED as error:
                answer = reference_error(self._about[2], error).verdict
            sys.stdout.flush()
            box, answer = [answer], None
            _send(connection, box)

    def _generate(self, numerics: Any, case: Case, geometry: Geometry) -> Any:
        kernel, *others = self._about
        self._tests = {}
        generator = InputGenerator(replace(kernel, numerics=numerics), *others)  # type: ignore[arg-type]
        case_data = generator.generate(case, geometry)
        self._tests = {name: each.bound.also_right for name, each in case_data.expected.items()}
        return case_data.inputs, {
            name: (each.value, _with_test(each.bound, None), each.bound.also_right is not None)
            for name, each in case_data.expected.items()
        }

    def _also_right(self, name: str, got: Any) -> Any:
        test = self._tests[name]
        return test and test(got)


def _send(connection: socket.socket, box: list[Any]) -> None:
    """Sends what is in the box. Large arrays go without a copy, and are freed one by one."""
    large: list[pickle.PickleBuffer] = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes >= LARGE_BYTES:
            large.append(buffer)
        return buffer.raw().nbytes < LARGE_BYTES

    body = pickle.dumps(box.pop(), pickle.HIGHEST_PROTOCOL, buffer_callback=is_inline)
    sizes = [len(large), len(body), *(each.raw().nbytes for each in large)]
    connection.sendall(np.array(sizes, np.int64).tobytes() + body, socket.MSG_NOSIGNAL)
    while large:
        connection.sendall(large.pop(0).raw(), socket.MSG_NOSIGNAL)


def _receive(connection: socket.socket) -> Any:
    def read(size: int) -> Any:
        array = np.empty(size, np.uint8)
        rest = array.data
        while rest:
            if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return array

    count, length = read(16).view(np.int64)
    sizes = read(8 * count).view(np.int64)
    return pickle.loads(read(length), buffers=[read(size) for size in sizes])


def _with_test(bound: ErrorBound, test: Any) -> ErrorBound:
    return dataclasses.replace(bound, also_right=test)


class RemoteGenerator(InputGenerator):
    def __init__(
        self, kernel: Kernel, variant: Variant, op: Op, seed: int, process: ReferenceProcess
    ) -> None:
        super().__init__(kernel, variant, op, seed)
        self._process = process

    def generate(self, case: Case, geometry: Geometry) -> CaseData:
        """Its `also_right` tests, which do not pickle, hold until the next case is generated."""
        ask = self._process.ask
        inputs, outputs = ask("_generate", self.precision.numerics, case, geometry)
        case_data = self._case_data(case, geometry, inputs, {})
        case_data.computed = {
            name: Expected(
                value,
                _with_test(bound, partial(ask, "_also_right", name) if has_test else None),
                self.dtypes[name],
                self.precision,
            )
            for name, (value, bound, has_test) in outputs.items()
        }
        return case_data
