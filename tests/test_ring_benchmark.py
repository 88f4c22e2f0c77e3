"""The ring's benchmark at tiny shapes, and its arithmetic."""

import re

from benchmarks import ring


def test_command_times_both_passes(capsys):
    ring.main(["--tiny"])
    rows = re.findall(r"^\| 32/(\d+) \| 8 \| ([\d,]+) / ([\d,]+) \|", capsys.readouterr().out, re.M)
    assert [key_heads for key_heads, *_ in rows] == ["8", "32"]
    assert all(time != "0" for _, *times in rows for time in times)


def test_break_even_is_where_work_overtakes_the_transfer():
    # Work of L^2 / 1e5 µs meets 4096 L bytes at 50 GB/s where L = 8192, and at 450 where L = 910.
    cases = [ring.Case(key_heads, length) for key_heads in (8, 32) for length in ring.LENGTHS]
    times = {(case, name): case.length**2 / 1e5 for case in cases for name in ring.PASSES}
    lines = list(ring.report(times))
    assert "| 32/8 | 4,096 | 168 / 168 | 16.8 / 50.3 | 37 / 112 | 336 / 1,007 |" in lines
    assert lines[-4:] == [
        "| 32/8 | 8 GPUs, NVLink | at most 1,024 (8,192) | 2,700 (21,600) |",
        "| 32/8 | 64 GPUs, InfiniBand | 8,200 (524,800) | 25,000 (1,600,000) |",
        "| 32/32 | 8 GPUs, NVLink | 3,600 (28,800) | 11,000 (88,000) |",
        "| 32/32 | 64 GPUs, InfiniBand | 33,000 (2,112,000) | above 49,152 (3,145,728) |",
    ]
