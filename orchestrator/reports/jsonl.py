"""One JSON object per case and device, written as the results arrive."""

from typing import Any, BinaryIO

import msgspec
from msgspec.structs import asdict

from orchestrator.events import Event, ResultsArrived, RunStarted, Timed
from orchestrator.reports.details import message
from orchestrator.reports.tally import Timings, combine
from workers.model.result import Result

_ENCODER = msgspec.json.Encoder()


class JsonLines:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._seed = 0
        self._is_bench = False
        self._timings = Timings()

    def handle(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self._seed, self._is_bench = event.settings.seed, event.command == "bench"
        elif isinstance(event, Timed) and self._is_bench:
            self._timings.add(event)
        elif isinstance(event, ResultsArrived):
            shared = self._shared(event)
            records = [_record(result, shared) for result in event.results]
            for record in records if self._timings else ():
                if rounds := self._timings.rounds(event.target.number, record["id"]):
                    timing = combine(rounds)
                    record["timing"] = asdict(timing) | {"share_of_copy": timing.share_of_copy}
            self._file.write(_encode(records))
            self._file.flush()

    def _shared(self, event: ResultsArrived) -> dict[str, Any]:
        target, device = event.target, event.device
        shared: dict[str, Any] = {
            "kernel": target.kernel,
            "op": target.op,
            "backend": target.backend,
            "dtype": target.variant.dtype,
            "node": device and device.node,
            "device": device and device.name,
            "device_model": device and device.model,
            "seed": self._seed,
        }
        sometimes = {"mode": target.variant.mode, "params": target.variant.params}
        shared |= {"sanitized": True} if target.sanitized else {}
        return shared | {k: v for k, v in (*sometimes.items(), ("note", target.note)) if v}


def _record(result: Result, shared: dict[str, Any]) -> dict[str, Any]:
    record = {
        "id": result.id,
        "status": result.status,
        **shared,
        "direction": result.direction,
        "shape": result.shape,
        "tier": result.tier,
        "attempts": result.attempts,
        "seconds": result.seconds,
        "bound_used": result.bound_used,
        "unjudged": result.unjudged,
    }
    if result.judged is not None:
        record |= {"judged": result.judged, "too_wide": result.too_wide}
    if result.ulps_used is not None:
        record["ulps_used"] = result.ulps_used
    if result.launches is not None:
        record["launches"] = result.launches
    if result.status != "pass":
        record |= {"message": message(result), "check": None}
    if result.failure is not None:
        record |= msgspec.structs.asdict(result.failure)
    if result.reason is not None:
        record["reason"] = result.reason
    return record


def _encode(records: list[dict[str, Any]]) -> bytes:
    try:
        lines = _ENCODER.encode_lines(records)
        if lines.isascii():
            return lines
    except UnicodeEncodeError:
        pass
    # Escaped, the file reads the same in any locale, and U+2028 splits no line.
    import json

    plain = msgspec.to_builtins(records)
    for record in plain:
        record["bound_used"] = json.loads(_ENCODER.encode(record["bound_used"]))  # inf is null.
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in plain).encode()
