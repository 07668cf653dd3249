"""The cost model against published times that it was not fitted on, and against arithmetic."""

import json
import os
from dataclasses import replace
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, python

from benchmarks.cost_model import fit_published, left_out, misordered, operators, published
from benchmarks.recordings import Recording
from bn3dlab import InputError, emulator
from bn3dlab.calibration.card_fit import Measurement, fit, modelled
from bn3dlab.calibration.programs import SOURCE, Probe, probes
from bn3dlab.core.errors import StoreError

CHIP = "ascend950"
CONSTANTS = emulator.CHIPS[CHIP].constants
STREAM = Probe("queued", "gelu", cores=8, count=6, nbytes=8192, buffers=2)


@pytest.mark.parametrize("chip", emulator.CHIPS)
def test_it_predicts_the_rows_that_no_fit_has_seen(chip):
    rows = [row for row in published(chip) if not row.fitted]
    times = modelled(chip, [row.figure for row in rows])
    errors = {row.name: time / row.figure.time_us - 1 for row, time in zip(rows, times, strict=True)}
    # That family was timed on a process's only launch, which the model leaves out, and takes 3 µs longer.
    sizes = [abs(errors[row.name]) for row in rows if row.group != "softmax_small"]
    assert len(rows) >= 5 and median(map(abs, errors.values())) <= 0.1 and max(sizes) <= 0.25, errors
    assert not misordered(rows, errors)[0]


@pytest.mark.parametrize("chip", emulator.CHIPS)
def test_a_fit_without_an_operator_predicts_it(chip):
    """On the short launches, which are quick, and in which the model's start-up counts most."""
    rows = operators(chip, longest_us=40)
    errors = left_out(chip, rows, emulator.CHIPS[chip].constants)
    assert len(rows) >= 30 and median(map(abs, errors.values())) <= 0.15, errors
    launches = [row.figure.program.model(chip) for row in rows]
    assert median(abs(each.time_us / row.figure.time_us - 1) for row, each in zip(rows, launches, strict=True)) <= 0.1
    inside = [
        each.interval_us[0] <= row.figure.time_us <= each.interval_us[1]
        for row, each in zip(rows, launches, strict=True)
    ]
    assert sum(inside) >= 0.85 * len(rows)


def test_a_recording_is_timed_as_its_launch_is(tmp_path, monkeypatch):
    changed = {"latency_cycles": 900, "operation_cycles": 3, "fetch_cycles": 5}
    program = Probe("queued", "scalar_add", cores=100, count=3, nbytes=256, buffers=2)
    expected = program.model(CHIP, changed)
    monkeypatch.setenv("BN3DLAB_EMULATOR_RECORDING", str(tmp_path / "steps"))
    assert program.model(CHIP).time_us < 0.9 * expected.time_us
    line = (tmp_path / "steps").read_text()
    assert Recording.of(line).model(CHIP, changed).interval_us == pytest.approx(expected.interval_us, rel=1e-4)
    with pytest.raises(StoreError, match="version 91"):
        Recording.of(f"9{line}").model(CHIP)


def test_the_interval_is_wider_where_the_model_knows_less():
    def width(program):
        low, high = program.model(CHIP).interval_us
        return high / low

    long = Probe("queued", "adds", cores=64, count=32, nbytes=16384, buffers=2)
    assert (
        1.2
        < width(long)
        < width(replace(long, count=1, nbytes=256))
        < width(Probe("resident", "scalar_add", nbytes=8192, second=8192, third=16384))
    )


def test_scalar_code_costs_what_its_text_counts(tmp_path):
    (tmp_path / "main.asc").write_text("""#include "kernel_operator.h"
        struct Walk {
            __aicore__ Walk() : at{1} {}
            __aicore__ constexpr int Step() const { return 2 + 1; }
            int at;
        };
        __global__ __vector__ void walk(int turns, int divisor) {
            Walk own;
            if (turns) for (int i = 0; i < turns; ++i) own.at = own.at * 3 / divisor; else own.at = 0;
            if constexpr (sizeof(int) * 2 == 1) { own.at += own.Step(); }
            AscendC::printf("%d ", own.at);
        }
        int main() { for (int turns = 0; turns <= 2000; turns += 1000) walk<<<1, nullptr, nullptr>>>(turns, 3); }""")
    run = emulator.emulate(tmp_path / "main.asc", constants={"operation_cycles": 1})
    assert run.passed and run.stdout == "0 1 1 "
    none, some, more = (launch.time_us * CONSTANTS["clock_mhz"] for launch in run.launches)
    assert more - some == pytest.approx(1000 * (3 + 3 + 8), abs=1)  # three operators, a branch and a division
    assert some - none > more - some + 0.1  # the loop's code is fetched once


@pytest.mark.parametrize("chip", emulator.CHIPS)
def test_a_fit_without_a_family_predicts_it(chip):
    """On the programs that stay in UB, which are quick. It starts from the priors, so no stored value helps."""
    rows = [row for row in published(chip) if row.figure.program.kernel == "resident"]
    priors = {
        name: (entry.bounds[0] * entry.bounds[1]) ** 0.5 for name, entry in emulator.CHIPS[chip].uncertain.items()
    }
    errors = left_out(chip, rows, priors)
    sizes = sorted(map(abs, errors.values()))
    wrong, pairs = misordered(rows, errors)
    assert median(sizes) <= 0.1 and sizes[len(sizes) * 9 // 10] <= 0.25 and sizes[-1] <= 0.5, errors
    assert len(wrong) <= 0.05 * pairs, wrong


def test_rows_that_are_kept_aside_or_left_out_do_not_move_the_fit():
    rows = [row for row in published("ascend910b") if row.figure.program.kernel == "resident"]

    def doubled(which):
        return [
            replace(row, figure=replace(row.figure, time_us=2 * row.figure.time_us)) if which(row) else row
            for row in rows
        ]

    def fit(rows):
        return fit_published("ascend910b", rows, 1, print).constants

    assert fit(doubled(lambda row: not row.fitted)) == fit(rows) != fit(doubled(lambda row: row.fitted))
    start = emulator.CHIPS["ascend910b"].constants
    plain, changed = (
        left_out("ascend910b", each, start, ["pto910"]) for each in (rows, doubled(lambda row: row.group == "pto910"))
    )
    assert {name: 2 * (1 + error) - 1 for name, error in changed.items()} == pytest.approx(plain)


def test_a_fit_recovers_constants_that_were_changed():
    truth = {"launch_us": 2.6, "launch_us_per_core": 0.03, "latency_cycles": 800, "port_factor": 1.4}
    available = probes(CHIP)
    programs = [
        available[name] for name in ("idle_1", "idle_32", "queued_small_tiles", "smx_3_multi_row", "gelu_with_vf")
    ]
    measurements = [Measurement(each, each.model(CHIP, truth).time_us) for each in programs]
    found = fit(CHIP, measurements, truth).constants
    assert found == pytest.approx(truth, rel=0.05)
    times = [each.time_us for each in measurements]
    assert modelled(CHIP, measurements, found) == pytest.approx(times, rel=0.02)
    assert modelled(CHIP, measurements) != pytest.approx(times, rel=0.2)
    with pytest.raises(InputError, match="above 0"):
        fit(CHIP, [Measurement(STREAM, float("nan"))])


def test_a_second_read_hits_l2_if_the_first_fitted():
    def traffic(rows):
        return (
            Probe("sweep", cores=64, count=2, nbytes=2048, runs=32, pitch=16384, second=rows, third=1)
            .model(CHIP)
            .traffic
        )

    small, large = traffic(2048), traffic(10240)
    assert (small.hbm_bytes, small.l2_bytes) == (2048 * 16384, 2048 * 16384)
    assert (large.hbm_bytes, large.l2_bytes) == (2 * 10240 * 16384, 0)


def test_a_core_gets_the_bandwidth_that_the_others_leave():
    """With one buffer the cores mostly compute, so a load takes far less than at a 64th of the bandwidth."""
    launch = Probe("queued", "gelu_calls", cores=64, count=16, nbytes=32768).model(CHIP)
    assert launch.pipes["MTE2"].busy_us < 0.7 * launch.pipes["MTE2"].bytes / CONSTANTS["gm_bytes_per_us"]


def test_vector_functions_take_what_the_cited_tables_say():
    result = emulator.emulate(ROOT / "tests/programs/costs.asc", values=False, constants={"port_factor": 1})
    assert result.passed, result.reason
    plain, exact, chain = (launch.pipes["V"].busy_us * 1650 for launch in result.launches)
    assert 2 * 100 < plain < 2 * 100 + 100  # two ports, each with a Div in four cycles
    assert 137 / 2 * 100 < exact < 137 * 100 and result.launches[1].register_instructions == 1 + 100 * (137 + 2)
    assert chain == pytest.approx(3 * 20000, rel=0.01)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    kernel=st.sampled_from(["flagged", "queued"]),
    work=st.sampled_from(["adds", "gelu", "gelu_calls", "scalar_add"]),
    cores=st.sampled_from([1, 3, 64, 100]),
    count=st.integers(1, 20),
    nbytes=st.sampled_from([256, 1024]),
    buffers=st.integers(1, 2),
)
def test_each_pipes_time_is_accounted_for(kernel, work, cores, count, nbytes, buffers):
    launch = Probe(kernel, work, cores, count=count, nbytes=nbytes, buffers=buffers).model(CHIP)
    assert len(launch.finish_us) == min(cores, 64) and max(launch.finish_us) == launch.time_us
    running = sum(launch.finish_us) / len(launch.finish_us) - launch.fixed_us
    for name, pipe in launch.pipes.items():
        lines = [line for line in launch.lines if line.pipe == name]
        assert (sum(line.instructions for line in lines), sum(line.bytes for line in lines)) == (
            pipe.instructions,
            pipe.bytes,
        )
        assert sum(line.busy_us for line in lines) == pytest.approx(pipe.busy_us, abs=1e-4)
        used = pipe.busy_us + sum(wait.time_us for wait in launch.waits if wait.pipe == name)
        assert used <= running + 1e-3
        if name == "MTE3" and cores <= 64:  # the last to finish
            assert used == pytest.approx(running, abs=1e-3)
    assert launch.pipes["MTE2"].bytes == launch.traffic.hbm_bytes == launch.traffic.l2_bytes == cores * count * nbytes


def test_a_wait_names_its_own_line_and_the_one_that_it_waits_on():
    wait = max((wait for wait in STREAM.model(CHIP).waits if wait.pipe == "V"), key=lambda wait: wait.time_us)
    source = SOURCE.read_text().splitlines()
    assert (
        wait.on_pipe == "MTE2" and "in.DeQue" in source[wait.at.line - 1] and "DataCopyPad" in source[wait.on.line - 1]
    )


def test_replaced_constants_hold_for_the_block_and_in_its_processes():
    before, identity = STREAM.model(CHIP).time_us, emulator.identity()
    with (
        emulator.constants({"launch_us": CONSTANTS["launch_us"] + 10}),
        emulator.constants({"crowding": CONSTANTS["crowding"]}),
    ):
        assert STREAM.model(CHIP).time_us == pytest.approx(before + 10)
        assert (
            emulator.identity() != identity
            and emulator.in_force("ascend910b") == emulator.CHIPS["ascend910b"].constants
        )
        assert json.loads(python("from bn3dlab import emulator; print(emulator.in_force()['launch_us'])")) > 10
    assert (STREAM.model(CHIP).time_us, emulator.identity()) == (before, identity)


@pytest.mark.parametrize(
    "values", [{"cores": 8}, {"launch_us": 0}, {"launch_us": float("nan")}, {"launch_us": "2"}, {"port_factor": 1e9}]
)
def test_a_bad_constant_is_refused(values):
    before = dict(os.environ)
    with pytest.raises(InputError, match=next(iter(values))), emulator.constants(values):
        pass
    assert dict(os.environ) == before


@pytest.mark.parametrize("chip", emulator.CHIPS)
def test_the_plausible_sets_reach_both_ends_of_every_range(chip):
    sets = emulator.plausible(chip)
    for name, entry in emulator.CHIPS[chip].uncertain.items():
        assert entry.low <= entry.value <= entry.high and entry.origin in ("physical", "cited", "fitted")
        assert sorted(each[name] for each in sets) == pytest.approx([entry.low] * 4 + [entry.high] * 4)
    program = replace(STREAM, work="gelu_calls")
    times = [program.model(chip, each).time_us for each in sets]
    assert min(times) < program.model(chip).time_us < max(times) == times[0]
