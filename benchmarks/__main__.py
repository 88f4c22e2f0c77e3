"""Times jax_flash beside the installed peers, and prints a table of times and ratios.

Each result is checked against NumPy. On a GPU a time is the sum over a call's kernels, from
CUPTI, averaged over ten calls, or five rounds of ten if they are long; elsewhere it is wall time.
The exit status is 1 if jax_flash failed.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import fnmatch
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.peers import OURS, PEERS, Peer
from benchmarks.turns import add_lock_option
from benchmarks.worker import Method, Worker
from benchmarks.workloads import GROUPS, Workload, random_workloads


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        type=select_workloads,
        help=f"names, parts of names, wildcard patterns or groups ({', '.join(GROUPS)}); "
        "all by default",
    )
    add(
        "--peers",
        nargs="+",
        choices=["none", *(peer.name for peer in PEERS)],
        help="by default, all that are installed",
    )
    add("--random", type=int, metavar="SEED", help="time twenty shapes drawn from this seed")
    add("--json", type=Path, metavar="FILE", help="also write every measurement there")
    add("--kernels", action="store_true", help="also list the time of each kernel")
    add("--tiny", action="store_true", help="shrink the shapes, to try it out on a CPU")
    add("--wall-time", action="store_true", help="include dispatch, fills and gaps between kernels")
    add("--unchecked", action="store_true", help="time results without checking them")
    add(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="for a peer to compile everything, and then to run each workload",
    )
    add_lock_option(parser)
    return parser.parse_args()


def select_workloads(word: str) -> list[Workload]:
    everything = [w for group in GROUPS.values() for w in group]
    chosen = (
        GROUPS.get(word)
        or [w for w in everything if fnmatch.fnmatchcase(w.name, word)]
        or [w for w in everything if word in w.name]
    )
    if not chosen:
        names = ", ".join(w.name for w in everything)
        raise argparse.ArgumentTypeError(f"{word!r} matches none of {names}")
    return chosen


def start_workers(
    peer: Peer, workloads: Sequence[Workload], method: Method, lock: Path
) -> list[Worker]:
    todo = [w for w in workloads if peer.can_run(w)]
    count = min(peer.processes, len(todo))
    shares = [todo[i::count] for i in range(count)]
    if peer is OURS:
        # The family of kernels is a setting of the whole process.
        shares = [[w for w in todo if w.sm80 == forced] for forced in (False, True)]
    return [Worker(peer, share, method, lock) for share in shares if share]


def main() -> int:
    arguments = parse_arguments()
    drawn = [] if arguments.random is None else [random_workloads(arguments.random)]
    selections = arguments.workloads + drawn or GROUPS.values()
    workloads = list(dict.fromkeys(w for selection in selections for w in selection))
    if arguments.tiny:
        workloads = [w.tiny() for w in workloads]
    peers = [
        p for p in PEERS if (p.name in arguments.peers if arguments.peers else p.is_installed())
    ]
    method = Method(not arguments.unchecked, arguments.wall_time, arguments.timeout)

    # Each worker checks results on one core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    rows: dict[str, report.Row] = {}
    with contextlib.ExitStack() as cleanup:
        start = time.monotonic()
        workers = [
            x
            for peer in (OURS, *peers)
            for x in start_workers(peer, workloads, method, arguments.lock)
        ]
        for worker in workers:
            cleanup.callback(worker.stop)
        # Nothing is timed while anything compiles, since that can use the GPU.
        setups = sorted({worker.wait_until_compiled() or "" for worker in workers} - {""})
        print(f"Compiled in {time.monotonic() - start:.0f} s", file=sys.stderr)
        names = list(dict.fromkeys(worker.peer.name for worker in workers))
        print(f"{'; '.join(setups)}.\n{report.header(names)}", flush=True)
        for worker in workers:
            worker.start_measuring()
        for w in workloads:
            rows[w.name] = {x.peer.name: x.result(w) for x in workers if w in x.todo}
            print(report.table_row(w.name, rows[w.name], names), flush=True)
            if arguments.json:
                record = {"setups": setups, "method": method, "workloads": rows}
                arguments.json.write_text(json.dumps(record, indent=1, default=dataclasses.asdict))

    print(
        "", *(report.kernels(rows) if arguments.kernels else ()), *report.failures(rows), sep="\n"
    )
    return any(m.failure for row in rows.values() for m in row[OURS.name].values())


if __name__ == "__main__":
    sys.exit(main())
