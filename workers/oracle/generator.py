"""Generates a case's inputs and expected outputs, and caches them for other kernels of the op.

The data is seeded by the op, the shape, the profile, the draw and the run's seed. Nothing about the
worker or the order of cases enters, so any process can make it again, and a case travels without
tensors. Nor does the kernel's name: kernels with the same `reference_key` get the same data.
"""

import hashlib
import os
import pickle
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import msgpack

from workers.cases.inputs import TensorMaker
from workers.model.case import Case, Variant
from workers.model.device import Device
from workers.model.dtypes import DTYPES, Array, round_to
from workers.model.kernel import Kernel
from workers.ops.op import Op
from workers.ops.signature import Geometry
from workers.oracle.bounds import Expected, Precision
from workers.oracle.case_data import CaseData
from workers.system.files import digest, memory_file

MAX_BYTES = 2**28
MEMORY_SHARE = 16
LARGEST_ENTRY_SHARE = 8
SLOTS = 2**16

_HEAD = struct.Struct("Q")
"""The number of bytes ever put in the ring."""
_SLOT = struct.Struct("16sQQ")
"""An index entry: a key's digest, the head before its value was written, and the value's length."""
_RING_START = _HEAD.size + SLOTS * _SLOT.size

MAX_DRAWS = 3
"""The most draws of a case that has nothing to judge. The last keeps its first row ordinary."""
MAX_TINY_DRAWS = 24
TINY_ELEMENTS = 16
"""A case this small often has nothing to judge, and is cheap, so it gets `MAX_TINY_DRAWS`."""
SEED_LIMIT = 2**31
"""Small enough for a kernel that takes its seed as a 32-bit integer."""


def create_reference_cache(device: Device) -> int:
    """Creates the cache's file and returns its descriptor. It takes memory only as it fills."""
    descriptor = memory_file("orchestrate-references")
    os.ftruncate(descriptor, _RING_START + min(MAX_BYTES, device.memory // MEMORY_SHARE))
    return descriptor


class ReferenceCache:
    """Keeps the case data that one kernel's child computed, for the next kernel of the same op.

    It is a file in memory that a worker owns and its children inherit: an index, and a ring that
    overwrites its oldest entries. It is never mapped, so a kernel's stray pointer cannot reach it.
    One process uses it at a time, and may be killed between any two writes. Keys leave out the
    run's seed, so a cache must serve one run only.
    """

    def __init__(self, descriptor: int) -> None:
        self._file = descriptor
        self._capacity = os.fstat(descriptor).st_size - _RING_START

    def get(self, key: bytes) -> Any | None:
        digest, place = _locate(key)
        found, start, length = _SLOT.unpack(os.pread(self._file, _SLOT.size, place))
        if found != digest or self._head() > start + self._capacity:
            return None
        return pickle.loads(os.pread(self._file, length, _RING_START + start % self._capacity))

    def put(self, key: bytes, value: object) -> None:
        entry = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if len(entry) > self._capacity // LARGEST_ENTRY_SHARE:
            return
        start = self._head()
        if start % self._capacity + len(entry) > self._capacity:
            start += -start % self._capacity
        digest, place = _locate(key)
        # In this order, a kill between two writes leaves no valid slot with damaged bytes.
        os.pwrite(self._file, _HEAD.pack(start + len(entry)), 0)
        os.pwrite(self._file, entry, _RING_START + start % self._capacity)
        os.pwrite(self._file, _SLOT.pack(digest, start, len(entry)), place)

    def _head(self) -> int:
        return int(_HEAD.unpack(os.pread(self._file, _HEAD.size, 0))[0])


def _locate(key: bytes) -> tuple[bytes, int]:
    digest = hashlib.blake2s(key, digest_size=16).digest()
    return digest, _HEAD.size + int.from_bytes(digest[:4]) % SLOTS * _SLOT.size


def reference_key(kernel: Kernel, variant: Variant) -> bytes:
    """A key that is equal for builds that get the same data and bounds for the same case."""
    if kernel.function:
        return msgpack.encode((kernel.function.digest, variant.dtypes, kernel.numerics))
    own_files = digest(kernel.files) if ":" in kernel.op else ""
    return msgpack.encode((kernel.op, own_files, variant.dtypes, kernel.numerics))


class InputGenerator:
    """Generates the `CaseData` of one build's cases."""

    def __init__(
        self,
        kernel: Kernel,
        variant: Variant,
        op: Op,
        seed: int,
        references: ReferenceCache | None = None,
    ) -> None:
        self._op, self._seed, self._goldens, self._references = op, seed, kernel.goldens, references
        self.dtypes = {name: DTYPES[dtype] for name, dtype in variant.dtypes.items()}
        # The type of a scale or a code is none to which a kernel may round its intermediates.
        self.precision = Precision(getattr(op, "logical_dtypes", self.dtypes), kernel.numerics)
        self._key = reference_key(kernel, variant)
        self._rng = np.random.Generator(np.random.PCG64(0))

    def generate(self, case: Case, geometry: Geometry) -> CaseData:
        if case.golden is not None or case.values is not None:
            return self._given(case, geometry)
        if self._references is None or self._op.distribution or self._op.logical:
            return self._drawn(case, geometry)
        is_broadcast = case.layout == "broadcast"  # The only layout that changes the values.
        about = (case.shape, case.attrs, case.inputs, is_broadcast, case.direction, case.draw)
        key = self._key + msgpack.encode(about)
        if cached := self._references.get(key):
            case_data = self._case_data(case, geometry, cached[0], {})
            case_data.computed = {
                name: Expected(value, bound, self.dtypes[name], self.precision)
                for name, (value, bound) in cached[1].items()
            }
            return case_data
        case_data = self._drawn(case, geometry)
        computed = case_data.computed
        # `also_right` is a closure, which does not pickle.
        may_fit = (
            case_data.largest * self.precision.wide.itemsize < MAX_BYTES // LARGEST_ENTRY_SHARE
        )
        if computed and may_fit and not any(each.bound.also_right for each in computed.values()):
            outputs = {name: (each.value, each.bound) for name, each in computed.items()}
            self._references.put(key, (case_data.inputs, outputs))
        return case_data

    def _drawn(self, case: Case, geometry: Geometry) -> CaseData:
        """Draws random inputs, and again while the op defines none of the outputs."""
        for attempt in range(MAX_TINY_DRAWS):
            random = self._reseed(case, attempt)
            numerics = self.precision.numerics
            spares = attempt + 1 >= MAX_DRAWS
            maker = TensorMaker(self._op, case, geometry, self.dtypes, numerics, self._rng, spares)
            case_data = self._case_data(case, geometry, self._inputs(maker), random)
            is_last = spares and not 0 < case_data.largest <= TINY_ELEMENTS
            if not case_data.has_nothing_to_judge or is_last:
                break
        return case_data

    def _inputs(self, maker: TensorMaker) -> dict[str, Array]:
        if self._op.logical is None:
            return maker.make()
        from workers.cases.quantised import make_stored  # Most runs do without its imports.

        return make_stored(maker)

    def _given(self, case: Case, geometry: Geometry) -> CaseData:
        """Takes the inputs from the case's own values, or from its golden."""
        random, inputs = self._reseed(case, 0), {}
        golden = None if case.golden is None else self._goldens[case.golden]
        if golden and random:
            random = {"seed": golden.seed, "offset": golden.offset}
        for name in self._op.read_and_written(case.direction)[0]:
            dtype, shape = self.dtypes[name], geometry.own_shapes[name]
            if golden and case.values is None:
                flat = round_to(np.array(golden.inputs[name]), dtype)
            else:
                flat = np.frombuffer((case.values or {})[name], dtype.numpy)
            inputs[name] = np.full(shape, flat[0]) if flat.size == 1 else flat.reshape(shape)
        return self._case_data(case, geometry, inputs, random)

    def _reseed(self, case: Case, attempt: int) -> dict[str, int]:
        """Seeds the generator by setting its state, which is cheap. Returns a sampler's seed."""
        key = f"{self._op.name} {case.shape.label} {case.inputs} {case.draw} {self._seed} {attempt}"
        bits = hashlib.blake2s(key.encode()).digest()
        self._rng.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": int.from_bytes(bits[:16]), "inc": int.from_bytes(bits[16:]) | 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        if not self._op.distribution:
            return {}
        return {"seed": int(self._rng.integers(SEED_LIMIT)), "offset": 0}

    def _case_data(
        self, case: Case, geometry: Geometry, inputs: dict[str, Array], random: dict[str, int]
    ) -> CaseData:
        kind: Callable[..., CaseData] = CaseData
        if self._op.logical:
            from workers.oracle.quantised_data import StoredData

            kind = StoredData
        return kind(self._op, case, geometry, self.dtypes, self.precision, inputs, random)
