"""`--require BACKEND[:MODEL[:COUNT]]`: devices whose absence is an error, not a skip."""

from collections import Counter
from difflib import get_close_matches

from msgspec import Struct

from orchestrator.errors import UsageError
from orchestrator.run.placement import DeviceNeeds, Hardware
from workers.backends import backend_names, find_backend


class Requirement(Struct, frozen=True):
    backend: str
    model: str = ""
    """Part of the model's name, in any letter case."""
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        """Raises `UsageError`."""
        backend, _, rest = text.partition(":")
        model, colon, count = rest.rpartition(":")
        if not colon:
            model, count = rest, "1"
        backend, names = backend.strip().lower(), backend_names()
        if backend not in names:
            close = get_close_matches(backend, names, n=1)
            advice = f"did you mean {close[0]}?" if close else f"there are {', '.join(names)}"
            raise UsageError(f"--require {text}: `{backend}` is not a back end; {advice}")
        if not count.strip().isdecimal() or len(count) > 9 or int(count) < 1:
            raise UsageError(
                f"--require {text}: write BACKEND[:MODEL[:COUNT]] with a count of 1 or more, "
                "such as cuda:H100:4 or cuda::4"
            )
        return cls(backend, model.strip().strip("*"), int(count))

    def __str__(self) -> str:
        count = f":{self.count}" if self.count > 1 else ""
        return f"--require {self.backend}:{self.model}{count}".rstrip(":")

    def shortfall(self, hardware: Hardware) -> str | None:
        """What is missing, if anything. Building or interpreting on a CPU does not count."""
        need = DeviceNeeds(self.backend, find_backend(self.backend).runs_on)
        models = Counter(device.model for device in hardware.devices(need))
        found = sum(n for model, n in models.items() if self.model.lower() in model.lower())
        if found >= self.count:
            return None
        if not models:
            return f"{self} is not met: {hardware.why_not(need)}"
        present = ", ".join(f"{count} of {model}" for model, count in sorted(models.items()))
        return f"{self} is not met: {found} found; the {self.backend} back end has {present}"
