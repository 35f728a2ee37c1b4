import io

from rich.console import Console

from orchestrator.reports.console import table_lines
from orchestrator.reports.text import Table

MODELS = ["emulated OpenCL (Oclgrind)", "pthread-skylake-avx512-AMD EPYC"]
TABLE = Table("Kernels", ["kernel", *MODELS, ""], [["sum", "pass 122", "pass 237", ""]])


class Terminal(io.StringIO):
    def isatty(self):
        return True


def lines(file, width):
    return [line.plain for line in table_lines(Console(file=file, width=width), TABLE)][2:]


def test_long_headings_wrap_where_the_table_would_not_fit():
    assert lines(Terminal(), 40) == [
        "  kernel  emulated    pthread-",
        "          OpenCL      skylake-",
        "          (Oclgrind)  avx512-AMD",
        "                      EPYC",
        "  sum     pass 122    pass 237",
    ]


def test_headings_stay_whole_in_a_wide_terminal_and_in_a_log():
    whole = f"  kernel  {MODELS[0]}  {MODELS[1]}"
    assert lines(Terminal(), 80)[0] == lines(io.StringIO(), 40)[0] == whole
