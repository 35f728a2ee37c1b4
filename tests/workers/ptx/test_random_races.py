"""Random kernels, against the definition of a race applied to every pair of accesses."""

import itertools
import random
from collections import defaultdict

import numpy as np
import pytest

from tests.workers.ptx.launching import fault, run

THREADS, BYTES = 64, 4096
VECTORS = {2: ("u16", "h1"), 4: ("v2.u16", "{h1, h2}"), 8: ("v4.u16", "{h1, h2, h1, h2}")}
BARRIERS = {"bar.sync 0;": THREADS, "bar.warp.sync -1;": 32, "bar.warp.sync r5;": 16}


def random_kernel(draw, space, blocks):
    """Its text, and whether it has a race. No two stores write the same value."""
    base = "tile" if space == "shared" else "b"
    text = f""".shared .align 16 .b8 tile[{BYTES}]; mov.u64 x0, {base};
        and.b32 r5, lane, 16; shl.b32 r5, 0xffff, r5; mov.u32 r6, 0;"""
    if space == "shared":
        text += "".join(
            f"mad.wide.u32 x1, tid, 4, x0; st.shared.u32 [x1+{at}], 0;"
            for at in range(0, BYTES, 256)
        )
        text += "bar.sync 0;"
    touches, reaches = defaultdict(list), []
    for index in range(draw.randint(2, 6)):
        stores, size, stride = (
            draw.random() < 0.4,
            draw.choice([2, 4, 8]),
            draw.choice([0, 1, 1, 2]),
        )
        flip, start = draw.choice([0, 0, 0, 1, 16, 32]), draw.choice([0, 0, 8, 1024, 2048])
        first = draw.randrange(THREADS * blocks)
        low, high = draw.choice([(0, 999), (0, 999), (first, first + 1), (first, first + 20)])
        if stores and not stride:
            high = low + 1
        kind, registers = VECTORS[size]
        text += f"""xor.b32 r1, r0, {flip}; mad.wide.u32 x1, r1, {stride * size}, x0;
            setp.ge.u32 p1, r0, {low}; setp.lt.and.u32 p1, r0, {high}, p1;
            add.u32 r1, r0, {256 * (index + 1)}; cvt.u16.u32 h1, r1; mov.b16 h2, h1;"""
        if stores:
            text += f"@p1 st.{space}.{kind} [x1+{start}], {registers};"
        else:
            text += (
                f"@p1 ld.{space}.{kind} {registers.replace('h1, h2}', 'h3, h4}')}, [x1+{start}];"
            )
            text += "".join(f"cvt.u32.u16 r1, h{i}; mad.lo.u32 r6, r6, 3, r1;" for i in range(1, 5))
        for thread in range(low, min(high, THREADS * blocks)):
            at = start + (thread ^ flip) * stride * size
            for half in range(at, at + size, 2):
                touches[half].append((index, thread, stores))
        barrier = draw.choice([*BARRIERS, "bar.sync 0;", ""])
        text += barrier
        reaches.append(BARRIERS.get(barrier, 1))

    def races(earlier, later):
        reach = max(reaches[earlier[0] : later[0]], default=1)
        return (earlier[2] or later[2]) and earlier[1] // reach != later[1] // reach

    pairs = (pair for each in touches.values() for pair in itertools.combinations(each, 2))
    return text + "st.global.u32 [own_a], r6;", any(itertools.starmap(races, pairs))


@pytest.mark.parametrize(("space", "blocks"), [("shared", 1), ("global", 1), ("global", 2)])
def test_every_race_is_found_and_nothing_else(space, blocks):
    outcomes = []
    for seed in range(100):
        text, has_race = random_kernel(random.Random(seed), space, blocks)
        options = {"b": np.zeros(BYTES + 8, np.uint8), "seed": seed}
        if has_race:
            assert fault(text, THREADS, blocks, **options).cause == f"{space}_race"
        else:
            run(text, THREADS, blocks, **options)
        outcomes.append(has_race)
    assert 15 < sum(outcomes) < 85
