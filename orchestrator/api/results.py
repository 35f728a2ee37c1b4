"""Results as Python objects, read from the lines of `--jsonl` so that the two cannot differ."""

from collections.abc import Callable
from io import BytesIO

import msgspec

from orchestrator.events import Event
from orchestrator.reports.jsonl import JsonLines
from workers.model.case import Direction, Scalar, Tier
from workers.model.result import FAILING, Check, Sample, Status


class CaseResult(msgspec.Struct, frozen=True, kw_only=True):
    """One case on one device, with the fields of a line of `--jsonl`."""

    id: str
    status: Status
    kernel: str
    op: str
    backend: str
    direction: Direction
    dtype: str
    shape: tuple[int, ...]
    node: str | None
    device: str | None
    device_model: str | None
    seed: int
    attempts: int
    seconds: float
    tier: Tier | None = None
    bound_used: float | None = None
    ulps_used: float | None = None
    unjudged: int = 0
    judged: int | None = None
    too_wide: int = 0
    launches: int | None = None
    mode: str | None = None
    params: dict[str, Scalar] = {}
    message: str | None = None
    check: Check | None = None
    cause: str | None = None
    tensor: str | None = None
    pattern: str | None = None
    samples: tuple[Sample, ...] = ()
    output: str = ""

    @property
    def failed(self) -> bool:
        """Whether it fails a run."""
        return self.status in FAILING


class ResultReader:
    """A listener that hands on each batch of results."""

    def __init__(self, deliver: Callable[[list[CaseResult]], None]) -> None:
        self._deliver, self._buffer = deliver, BytesIO()
        self._lines = JsonLines(self._buffer)
        self._decoder = msgspec.json.Decoder(CaseResult)

    def handle(self, event: Event) -> None:
        self._lines.handle(event)
        if lines := self._buffer.getvalue():
            self._buffer.seek(0)
            self._buffer.truncate()
            self._deliver(self._decoder.decode_lines(lines))
