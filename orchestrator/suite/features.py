"""Reads `requires`. A feature that no device can have would make every case a skip."""

import re
from collections.abc import Iterable
from functools import partial

from orchestrator.suite.draft import Draft
from orchestrator.suite.mistakes import MistakeError, suggestion
from workers.backends import all_backends, find_kind
from workers.backends.base import Backend
from workers.model.device import CPU, DeviceKind
from workers.system.hardware import describe_cpu


def read_requires(draft: Draft, backend: Backend) -> tuple[str, ...]:
    kinds = {*backend.runs_on, *[CPU.name] * (backend.without_device == "interpret")}
    is_shared = not draft.is_own("requires") or "backend" in draft.broken
    read = partial(_feature, kinds=kinds, backend=backend, is_shared=is_shared)
    return draft.each(draft.table.requires, read, "requires")


def _feature(written: str, kinds: set[str], backend: Backend, is_shared: bool) -> str:
    name = written.strip().lower()
    own = [find_kind(kind) for kind in sorted(kinds)]
    if any(_may_have(kind, name) for kind in own):
        return name
    every = sorted({kind for each in all_backends().values() for kind in each.runs_on})
    others = [kind for kind in map(find_kind, every) if _may_have(kind, name)]
    if others and is_shared:  # It may be meant for other kernels.
        return name
    if declared := [kind.name for kind in others if kind.features]:
        raise MistakeError(
            f"`{name}` is a feature of {declared[0]} devices, and {backend.name} kernels run on "
            f"{' or '.join(backend.runs_on)}"
        )
    hint = suggestion(name, _features(own)) or "; `orchestrate devices --json` lists those here"
    raise MistakeError(f"unknown feature `{written}`{hint}")


def _may_have(kind: DeviceKind, name: str) -> bool:
    if not kind.features or name in kind.features or re.fullmatch(kind.other_features, name):
        return True
    return kind is CPU and name in describe_cpu()[1]


def _features(kinds: Iterable[DeviceKind]) -> list[str]:
    return sorted(name for kind in kinds for name in kind.features)
