import sys
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

from tools.benchmark import report, startup, with_tflayers
from tools.benchmark.__main__ import parse
from tools.benchmark.measuring import Results, difference
from tools.benchmark.parameters import flops, make_weights, shapes_of
from tools.benchmark.systems import OURS, Failure, System, Worker, peers_for
from tools.benchmark.turns import LEAST_ROUNDS, take_turns
from tools.benchmark.workload import END, SEARCH_STEPS, WORKLOADS, Workload, batch_of, digest, make_batch

KERAS_ON, KERAS_OFF = System("Keras", "keras", True), System("Keras", "keras", False)
RETURNN, TORCH = System("RETURNN", "returnn", True), System("PyTorch", "torch")


def test_the_frozen_graph_gives_the_loss_of_the_training_step():
    conv, batch = Workload("conv"), batch_of([9, 5, 12])
    weights = make_weights(conv)
    training, inference = with_tflayers.training(conv, weights), with_tflayers.inference(conv, weights)
    step = training.prepare(batch)
    first = step()
    assert training.parameters == inference.parameters == 1_492_606
    assert first == pytest.approx(digest("conv", batch, inference.prepare(batch)()), rel=1e-5)
    assert step() < first
    training.reset()
    assert step() == pytest.approx(first, rel=1e-6)


def test_the_search_takes_all_its_steps_and_depends_on_the_input():
    search, batch = Workload("search"), batch_of([21, 12])
    one, other = digest("search", batch, with_tflayers.inference(search, make_weights(search)).prepare(batch)())
    assert len(one) == len(other) == SEARCH_STEPS
    assert END not in one + other
    assert one != other


def test_flops_count_real_frames():
    ragged, equal = make_batch("ragged").lengths, make_batch("equal").lengths
    lstms = 2 * 1024 * (40 + 256) + 4 * 1024 * (512 + 256) + 512 * 30
    assert flops(Workload("blstm"), ragged, training=False) == 2 * 2800 * lstms
    assert flops(Workload("blstm"), equal, training=True) == 2 * 2800 * (3 * lstms - 2 * 1024 * 40)
    convs = 40 * 9 * (32 + 32 * 32) + 5 * 256 * (640 + 256 + 256) + 256 * 30
    assert flops(Workload("conv"), ragged, training=False) == 2 * 2800 * convs
    eight = np.array([8])  # 4 frames after one stride or pool, and 2 after both
    block = 144 * 144 * (16 + 4 + 3) + 15 * 144 + 2 * 2 * 144
    conformer = 4 * 3 * 40 * 144 + 2 * (3 * 144 * 144 + 4 * block + 144 * 30)
    assert flops(Workload("conformer"), eight, training=False) == 2 * conformer
    encoder = 8 * 2 * 1024 * (40 + 256) + 4 * 2 * 1024 * (512 + 256) + 2 * 512 * 128
    step = 1024 * (128 + 512 + 256) + 256 * 128 + 2 * (128 + 512) + (256 + 512) * 30
    assert flops(Workload("search"), eight, training=False) == 2 * (encoder + 25 * 8 * step)


@pytest.mark.parametrize("name", ["conv", "blstm"])
def test_ten_times_the_layers_is_ten_times_the_work(name):
    plain, deep = (flops(Workload(name, repeats), np.array([9]), training=True) for repeats in (1, 10))
    assert deep / plain == pytest.approx(10, rel=0.015)


def test_a_peer_must_compute_the_same():
    def answer(parameters=7, **results):
        return {"parameters": parameters, "results": results}

    ours = answer(ragged=10.0, equal=20.0)
    assert difference("conv", TORCH, answer(ragged=10.00001, equal=20.0), ours) is None
    assert "8 parameters" in difference("conv", TORCH, answer(8, ragged=10.0, equal=20.0), ours)
    assert "ragged" in difference("conv", TORCH, answer(ragged=float("nan"), equal=20.0), ours)
    assert difference("conv", RETURNN, answer(ragged=11.0, equal=20.0), ours) is None
    assert "equal" in difference("conv", RETURNN, answer(ragged=10.0, equal=21.0), ours)
    assert "ragged" in difference("blstm", RETURNN, answer(ragged=11.0, equal=20.0), ours)
    assert "1 of its 2" in difference("search", RETURNN, answer(ragged=[[1], [2]]), answer(ragged=[[1], [3]]))


def turns(step_seconds, seconds, rounds):
    order = []

    def run(system, kind, left):
        order.append(system)
        return [step_seconds[system]] * max(int(left / step_seconds[system]), 1)

    times = take_turns([(system, "ragged") for system in step_seconds], run, seconds, rounds)
    return {system: len(found) for (system, _), found in times.items()}, order


def test_fast_systems_share_the_seconds_in_turns():
    assert turns({OURS: 0.25, TORCH: 0.5}, 12, 3) == ({OURS: 24, TORCH: 12}, [OURS, TORCH] * 3)


def test_slow_systems_get_turns_as_they_matter():
    counts, _ = turns({OURS: 9, TORCH: 2, RETURNN: 2.2, KERAS_ON: 4, KERAS_OFF: 8}, 1, 6)
    assert counts == {OURS: 6, TORCH: 6, RETURNN: 6, KERAS_ON: LEAST_ROUNDS, KERAS_OFF: 1}


def test_the_tables_judge_each_target_against_its_own_peer():
    ragged, equal = {OURS: 1.0, KERAS_ON: 3.0, RETURNN: 2.0, TORCH: 1.499}, {OURS: 1.0, KERAS_ON: 1.0}
    equal[replace(OURS, disabled=("lstm_kernel",))] = 0.5  # no peer
    conv = Results(
        "conv",
        training={(one, "ragged"): [time, time, 99] for one, time in ragged.items()}
        | {(one, "equal"): [time] for one, time in equal.items()},
        inference={(OURS, "single"): [0.01]},
        first_step={OURS: 3.0, KERAS_ON: 4.0, RETURNN: 1.0, TORCH: 0.1},
        idle_memory=dict.fromkeys(ragged, 10**8),
        peak_memory={OURS: 6 * 10**8, KERAS_ON: 10**9, RETURNN: 5 * 10**8, TORCH: 10**8},
        scaling={"equal": [1.0], "long": [12.0], "deep": [9.0]},
        left_out={KERAS_OFF: "it broke"},
    )
    for by_system in (conv.first_step, conv.idle_memory, conv.peak_memory):
        by_system |= {one: 1 for one in equal if one.disabled}
    search = Results("search", inference={(OURS, "ragged"): [1.0], (RETURNN, "ragged"): [2.5]})
    table = report.target_table([conv, search]).replace("\N{MULTIPLICATION SIGN}", "x").replace("\N{EN DASH}", "-")
    assert [line.strip("| ").split(" | ")[2:] for line in table.splitlines()[2:]] == [
        ["1.49x PyTorch: **missed**", "-"],
        ["1.00x Keras: **missed**", "-"],
        ["no peer", "-"],
        ["-", "2.50x RETURNN: met"],
        ["0.75x: met", "-"],
        ["1.20x: **missed**", "-"],
        ["12.00x: **missed**", "-"],
        ["9.00x: met", "-"],
    ]
    details = report.workload_table(conv, 1e11)
    assert "| 1000 (1000-1000; 1) | 10.0 (10.0-10.0; 1) | 3.0 | 600 (100) |" in details
    assert "| 31 (31%) |" in details and "| tflayers, no `lstm_kernel` |" in details
    assert "Keras, oneDNN off is left out: it broke" in details


def test_the_large_workload_has_its_own_size_batches_and_targets():
    assert sum(map(np.prod, shapes_of(Workload.named("large")).values())) == 18_452_510
    assert [make_batch(kind, large=True).lengths.sum() for kind in ("ragged", "bucketed")] == [5400, 5400]
    times = {(OURS, "ragged"): [1], (TORCH, "ragged"): [1.9], (OURS, "bucketed"): [1], (TORCH, "bucketed"): [1.5]}
    rows = report.target_table([Results("large", training=times)]).splitlines()[2:]
    assert [("real size" in row, "missed" in row) for row in rows] == [(True, True), (True, False)]


def test_the_start_up_is_judged_by_its_ratios():
    rows = startup.startup_table([3.0, 10.0, 7.0, 2.0]).splitlines()[2:]
    assert ["0.30" in rows[0], "met" in rows[0], "3.50" in rows[1], "missed" in rows[1]] == [True] * 4


def test_a_missing_peer_says_why(tmp_path):
    absent, arguments = System("Absent", "absent"), (Workload("conv"), tmp_path / "weights.npz")
    with ExitStack() as stack:
        with pytest.raises(Failure, match="cannot be run: No such file"):
            Worker(stack, str(tmp_path / "python"), absent, *arguments)
        worker = Worker(stack, sys.executable, absent, *arguments)
        worker.ask("versions")
        with pytest.raises(Failure, match=r"^ModuleNotFoundError: .*with_absent"):
            worker.answer()


def test_the_command_line():
    workloads, settings = parse(["--workload", "blstm", "--rounds", "3", "--peer-python", "python3"])
    assert (workloads, settings.rounds, settings.peer_python) == (["blstm"], 3, "python3")
    assert parse([])[0] == ["conv"]
    assert parse(["--workload", "all"])[0] == list(WORKLOADS)
    workloads, settings = parse(["--workload", "all", "--no-inference", "--peers", "torch", "keras-eigen"])
    assert "search" not in workloads
    assert peers_for("conv", settings.peers, compiled=False) == [KERAS_OFF, TORCH]
    with pytest.raises(SystemExit):
        parse(["--rounds", "0"])
