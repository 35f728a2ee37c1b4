"""Runs a check that the suite names, with whatever its parameters ask for."""

import inspect
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from workers.files import find_object
from workers.results import Failed, Failure

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class CustomCheck:
    def __init__(self, files: Mapping[str, bytes], reference: str) -> None:
        self.name = reference.rpartition(":")[2]
        try:
            self._function = find_object(files, reference)
            parameters = inspect.signature(self._function).parameters.values()
        except Exception as error:
            raise self._broken(f"does not load: {type(error).__name__}: {error}") from None
        self.needs = {p.name for p in parameters if p.kind in _BY_NAME and p.default is p.empty}
        self._takes = {p.name for p in parameters if p.kind in _BY_NAME}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def require(self, names: set[str]) -> None:
        """Raises `Failed` if no case could supply what it needs."""
        if unknown := sorted(self.needs - names):
            offered = ", ".join(sorted(names))
            raise self._broken(f"takes `{unknown[0]}`; a check can take {offered}")

    def run(self, offered: Mapping[str, Any]) -> None:
        arguments = {k: v for k, v in offered.items() if self._takes_all or k in self._takes}
        try:
            outcome = self._function(**arguments)
        except AssertionError as error:
            line = traceback.extract_tb(error.__traceback__)[-1].line or ""
            outcome = " ".join(str(error).split()) or line or False
        except Exception as error:
            raise self._broken(f"raised {type(error).__name__}: {error}") from None
        if isinstance(outcome, str):
            if outcome:
                raise self._failed(f"failed: {outcome}")
        elif outcome is not None and not np.all(outcome):
            raise self._failed("failed")

    def _failed(self, words: str) -> Failed:
        return Failed(Failure("custom", self.name, f"the check `{self.name}` {words}"))

    def _broken(self, words: str) -> Failed:
        trace = traceback.format_exc(limit=-4).replace("NoneType: None\n", "")
        message = f"the check `{self.name}` {words}"
        return Failed(Failure("custom", "broken_check", message, output=trace), "error")
