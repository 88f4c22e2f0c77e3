"""The benchmark at tiny shapes, its check of results, and its arithmetic."""

import dataclasses
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from benchmarks import chart, check, jax_peers, report
from benchmarks.peers import OURS
from benchmarks.usage import __main__ as usage
from benchmarks.usage import cases
from benchmarks.worker import Measurement, Method, Worker
from benchmarks.workloads import GROUPS, make_inputs, random_workloads

TINY = {w.name: w.tiny() for group in GROUPS.values() for w in group}


def test_command_checks_and_times_every_variant(tmp_path):
    arguments = "variants mla decode-b1-32k decode-ragged* sm80-d64-4k".split()
    arguments += "--tiny --peers then-gate --json".split()
    table = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", *arguments, tmp_path / "times.json"],
        cwd=Path(__file__).parents[1],
        text=True,
    )
    rows = json.loads((tmp_path / "times.json").read_text())["workloads"]
    ragged = ["decode-ragged", "decode-ragged-paged", "decode-ragged-paged-fp8"]
    others = ["mla-192-128", "decode-b1-32k", *ragged, "sm80-d64-4k"]
    assert list(rows) == [w.name for w in GROUPS["variants"]] + others
    assert list(rows["gated"]) == ["jax_flash", "then-gate"]
    for name, row in rows.items():
        assert f"| {name} | {row['jax_flash']['forward']['microseconds']:.0f} " in table
        for passes in row.values():
            assert list(passes) == ["forward"] + ["training"] * ("decode" not in name)
            assert all(0 < found["relative_error"] < 0.01 for found in passes.values())


def unfused_results(w, inputs):
    runner = jax_peers.Runner(jax_peers.unfused, {w: ["training"]})
    call = runner.bind(w, inputs)("training", check.sampled_cotangent(w, inputs.cotangent))
    return runner.sample(w, "training", call)


def test_check_finds_a_wrong_output_or_gradient():
    w = TINY["t5-bias"]
    inputs = make_inputs(w)
    results = unfused_results(w, inputs)
    assert check.check(w, inputs, results, None) < 0.01
    assert set(results) == {"out", "query", "key", "value", "table"}
    for name in results:
        for factor in (1.1, np.nan):
            with pytest.raises(check.WrongResult, match=name):
                check.check(w, inputs, results | {name: results[name] * factor}, None)


def test_check_finds_a_peer_that_leaves_dropout_out():
    w = TINY["bert-dropout"]
    inputs = make_inputs(w)
    assert check.check(w, inputs, unfused_results(w, inputs), None) > 0.2
    with pytest.raises(check.WrongResult):
        check.check(w, inputs, unfused_results(TINY["vit-197"], inputs), None)


def test_random_shapes_follow_their_seed_and_cover_the_range():
    drawn = random_workloads(0, count=200)
    assert drawn[:20] == random_workloads(0) != random_workloads(1)
    assert all(OURS.can_run(w) for w in drawn)
    assert {32, 256} <= {w.dim for w in drawn}
    assert {1, 16} <= {w.heads // w.kv_heads for w in drawn}
    assert {w.length % 2 for w in drawn} == {w.queries == w.length for w in drawn} == {0, 1}


def test_peer_that_does_not_answer_fails_in_its_cells(tmp_path):
    w = TINY["d64-4k"]
    method = Method(checked=True, wall_time=True, timeout=0.001)
    worker = Worker(OURS, [w], method, tmp_path / "lock")
    assert worker.wait_until_compiled() is None
    worker.start_measuring()
    row = {OURS.name: worker.result(w)}
    assert report.table_row(w.name, row, [OURS.name]) == "| d64-4k | failed |"
    assert "timed out" in next(report.failures({w.name: row}))


def test_each_ratio_is_against_the_best_peer_in_that_pass():
    row = {
        "jax_flash": {"forward": Measurement(100), "training": Measurement(300)},
        "a": {"forward": Measurement(150), "training": Measurement(450)},
        "b": {"forward": Measurement(90)},
        "c": {"forward": Measurement(200), "training": Measurement(failure="no")},
    }
    assert report.table_row("w", row, [*row, "d"]) == (
        "| w | 100 / 200 / 300 | 150 / 300 / 450 | 90 | 200 / failed / failed |  "
        "| 0.90 b | 1.50 a | 1.50 a |"
    )


def test_chart_draws_a_bar_for_each_pass_that_has_a_peer(tmp_path):
    def times(forward, training):
        return {"forward": {"microseconds": forward}, "training": {"microseconds": training}}

    rows = {"a": {OURS.name: times(2, 8), "cudnn": times(3, 4)}, "alone": {OURS.name: times(1, 2)}}
    (tmp_path / "run.json").write_text(json.dumps({"workloads": rows}))
    figure = chart.draw(chart.load(tmp_path / "run.json"))
    assert [[bar.get_width() for bar in axes.patches] for axes in figure.axes] == [[1.5], [0.5]]


def test_usage_command_times_a_training_step(capsys, tmp_path):
    usage.main(["models", "--only", "Llama", "--tiny", "--lock", str(tmp_path / "lock")])
    name, _, *times, ratio, _ = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    ours, peer = (int(time.replace(",", "")) for time in times)
    assert name == "Llama blocks with packed documents"
    assert float(ratio) == pytest.approx(peer / ours, abs=0.02)


def test_usage_refuses_to_time_results_that_differ(tmp_path):
    case = dataclasses.replace(cases.GROUPS["calls"][0].tiny(), peer=partial(cases.XLA, scale=2.0))
    with ThreadPoolExecutor() as pool, pytest.raises(check.WrongResult):
        usage.Comparison(case, pool).cells(tmp_path / "lock")
