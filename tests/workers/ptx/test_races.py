import numpy as np
import pytest

from tests.workers.ptx.launching import run
from workers.ptx import Fault

REVERSE = """
.shared .align 4 .b8 tile[256];
ld.global.u32 r1, [own_a];
mov.u32 r2, tile; mad.lo.u32 r3, tid, 4, r2;
.loc 1 10 1
st.shared.u32 [r3], r1;
{barrier}
xor.b32 r4, tid, {partner}; mad.lo.u32 r3, r4, 4, r2;
.loc 1 12 1
ld.shared.u32 r1, [r3];
st.global.u32 [own_b], r1;
"""
FILE = '.file 1 "/home/user/reverse.cu"\n'


@pytest.mark.parametrize("seed", range(4))
def test_a_missing_barrier_is_a_race_that_names_both_lines(seed):
    right = run(REVERSE.format(barrier="bar.sync 0;", partner=63), 64, before=FILE, seed=seed)
    assert right.tolist() == np.arange(64, 0, -1).tolist()
    with pytest.raises(Fault) as caught:
        run(REVERSE.format(barrier="", partner=63), 64, before=FILE, seed=seed)
    assert (caught.value.kind, caught.value.cause) == ("race", "shared_race")
    assert "writes it at reverse.cu:10" in caught.value.message
    assert "reads it at reverse.cu:12" in caught.value.message
