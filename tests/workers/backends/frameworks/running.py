"""One run for each back end, whose results many tests share: a framework is slow to import."""

from tests.support import need, run_suite, write_files


class KernelResults:
    def __init__(self, results):
        assert results
        self.results = results
        self.statuses = {result["status"] for result in results}
        self.checks = {result.get("check") for result in results} - {None}
        self.directions = {result["direction"] for result in results}
        self.messages = "\n".join(result.get("message") or "" for result in results)

    def only(self, *parts):
        """Those whose id has all of these parts."""
        return KernelResults([r for r in self.results if set(parts) <= set(r["id"].split("/"))])

    def __repr__(self):
        return f"{self.statuses}: {self.messages.strip()[:1000]}"


def run_kernels(folder, backend, suite, source="", *flags):
    need(backend)
    defaults = f'[defaults]\nbackend = "{backend}"\nsource = "kernels.py"\n'
    write_files(folder, {"suite.toml": defaults + suite, "kernels.py": source})
    finished = run_suite(folder, "suite.toml", "-j", "1", *flags)
    assert len(finished.by_kernel()) == suite.count("[[kernel]]")
    return {name: KernelResults(results) for name, results in finished.by_kernel().items()}
