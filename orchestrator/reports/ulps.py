"""The largest error of each build that has `max_ulps`, in units in the last place."""

from orchestrator.reports.tally import Tally, build_label
from orchestrator.reports.text import Table


def ulps_table(tally: Tally) -> Table:
    rows = [
        [kernel, build_label(cell.target), cell.model, f"{cell.ulps_used:.3g}", cell.furthest]
        for kernel, cells in tally.kernels.items()
        for cell in cells
        if cell.ulps_used is not None
    ]
    return Table("Largest error in ulps", ["kernel", "build", "device", "ulps used", "case"], rows)
