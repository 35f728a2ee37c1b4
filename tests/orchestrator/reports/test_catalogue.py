"""How the catalogue describes an op."""

import pytest

from orchestrator.reports.catalogue import c_prototype
from workers.ops import all_ops


@pytest.mark.parametrize(
    ("op", "direction", "parameters"),
    [
        ("argmax", "forward", "const DTYPE *x, int64_t *y, int64_t m, int64_t k, int64_t n"),
        ("poisson", "forward", "DTYPE *y, int64_t n, uint64_t seed, uint64_t offset"),
        ("rms_norm", "backward", "DTYPE *dx, DTYPE *dweight, int64_t m, int64_t k, double eps"),
        ("cvm", "forward", "int64_t m, int64_t k, int64_t s, int64_t use_cvm"),
    ],
)
def test_c_prototypes_follow_the_calling_convention(op, direction, parameters):
    assert c_prototype(all_ops()[op], direction).endswith(f"{parameters});")
