"""The sampler, and searches replayed against recorded spaces."""

import gzip
import itertools
import json
import os
import random
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BN, cli, cli_json

import bn3dlab
from bn3dlab.operators.tiler import Space
from bn3dlab.tuning import replaying, surrogate
from bn3dlab.tuning.sampler import SpaceSampler, sampler_for
from bn3dlab.tuning.sweep import Trial

POINTS = [{"a": a, "b": b} for a, b in itertools.product(range(1, 7), [1, 2, 4, 8]) if a * b <= 16]


def result(config, value, unit="ms", **fields):
    measurements = [{"name": "time", "value": value, "unit": unit}]
    return {"configuration": config, "invalidity": "correct", "correctness": 1, "measurements": measurements, **fields}


def clean():
    return [result(point, 1 + abs(point["a"] - 3) + 1 / point["b"]) for point in POINTS]


def write(results, name="space.json", encode=str.encode, **document):
    Path(name).write_bytes(encode(json.dumps({**document, "results": results})))
    return name


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), method=st.sampled_from(["bayes", "random", "tpe", "nsga2"]), pause=st.integers(1, 12))
def test_each_legal_point_is_proposed_once_also_across_a_pause(seed, method, pause):
    told = []
    for budget in (pause, len(POINTS) - pause):  # as if the study were reopened
        sampler = SpaceSampler(POINTS, [POINTS[5]], seed, method)
        for _ in range(budget):
            point = sampler.propose(told)
            time_us = None if point["a"] == 2 else point["a"] / point["b"]
            told.append(Trial(point, "ok" if time_us else "crash", time_us))
    visited = [trial.config for trial in told]
    assert visited[0] == POINTS[5] and sorted(visited, key=POINTS.index) == POINTS
    with pytest.raises(ValueError, match="have been tried"):
        sampler.propose(told)


def test_a_replay_repeats_and_ends_with_the_space():
    name = write(clean())
    short, whole = (cli_json("replay", name, "--trials", n, "--seed", 3) for n in (12, 99))
    assert short["trials"] == whole["trials"][:12] != cli_json("replay", name, "--trials", 12)["trials"]
    assert (len(whole["trials"]), whole["time_source"], whole["fraction_of_optimum"]) == (len(POINTS), "replayed", 1)
    assert (whole["best"]["config"], whole["best"]["time_us"]) == ({"a": 3, "b": 4}, 1250)


def only_runtimes(each):
    return {"configuration": each["configuration"], "times": {"runtimes": [each["measurements"][0]["value"]] * 2}}


def in_unit(unit, factor=1):
    return [result(each["configuration"], each["measurements"][0]["value"] * factor, unit) for each in clean()]


@pytest.mark.parametrize(
    "saved",
    [
        lambda: write(clean(), "space.json.gz", lambda text: gzip.compress(text.encode())),
        lambda: write(clean(), encode=lambda text: text.encode("utf-8-sig")),
        lambda: write(clean(), encode=lambda text: text.encode("utf-16")),
        lambda: write(in_unit(""), metadata={"timeunit": "miliseconds"}),
        lambda: write(in_unit("microseconds", 1000)),
        lambda: write([*map(only_runtimes, clean())]),
        lambda: write([*clean(), *clean(), result({"a": 9, "b": 9}, "InvalidConfig", invalidity="constraints")]),
    ],
)
def test_quirks_change_nothing(saved):
    assert bn3dlab.replay(saved()).trials == bn3dlab.replay(write(clean(), "clean.json")).trials


def test_failed_points_use_up_trials():
    failures = [("RuntimeFailedConfig", "correct"), (1e20, "correct"), (0.1, "compile"), (0.1, "correctness")]
    results = [result({"a": [n], "b": None}, value, invalidity=why) for n, (value, why) in enumerate(failures)]
    replayed = bn3dlab.replay(write([*results, result({"a": "x", "b": 0.5}, 2)]))
    assert sorted(trial.status for trial in replayed.trials) == ["build", "crash", "crash", "ok", "wrong"]
    assert replayed.best.time_us == 2000


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (lambda: "absent.json", "does not exist"),
        (lambda: write(clean(), encode=lambda text: text.encode()[:-9]), "not valid JSON"),
        (lambda: write(clean(), encode=lambda text: gzip.compress(text.encode())[:-20]), "cannot be read"),
        (lambda: write({}), "not a T4 file"),
        (lambda: write([]), "no correct result"),
        (lambda: write([*clean(), 7]), f"result {len(POINTS) + 1}"),
        (lambda: write([*clean(), result({"a": 1}, 1)]), "its knobs are ['a']"),
        (lambda: write(in_unit("GFLOP/s")), "unknown unit"),
        (lambda: write([{"configuration": {"a": 1}, "objectives": ["score"]}]), "only times"),
        (lambda: write(clean() * 99, encode=lambda text: gzip.compress(text.encode())), "larger than the limit"),
    ],
)
def test_a_bad_file_is_named(monkeypatch, saved, cause):
    monkeypatch.setattr(replaying, "MAX_BYTES", 50_000)
    done = cli("replay", name := saved())
    assert done.exit_code == 2 and name in done.stderr and cause in done.stderr


@pytest.mark.usefixtures("no_worker")
def test_an_exported_sweep_replays():
    sweep = bn3dlab.tune(BN, shape=(2, 8, 4, 8, 8), backend="sim", trials=4)
    bn3dlab.export(out="out", budget=1)
    replayed = bn3dlab.replay(next(Path("out").rglob("*_T4.json")))
    assert [trial.config for trial in replayed.trials[:2]] == [trial.config for trial in sweep.trials[:2]]
    assert replayed.best.time_us == pytest.approx(min(trial.time_us for trial in sweep.trials))
    assert replayed.space.recorded_as == "modelled"


@pytest.mark.parametrize("space", ["reduce_grad_ndhwc", "reduce_grad_ncdhw", "norm_backward"])
def test_our_own_spaces_are_solved_in_40_trials(space):
    assert fmean(bn3dlab.replay(space, trials=40, seed=seed).progress()[-1] for seed in range(5)) >= 0.97


@pytest.mark.parametrize("sampler", ["bayes", "tpe", "nsga2"])
def test_each_sampler_learns_from_its_trials(sampler):
    def late_times(method):
        runs = (bn3dlab.replay("reduce_grad_ndhwc", trials=40, seed=seed, sampler=method) for seed in range(2))
        return fmean(trial.time_us for run in runs for trial in run.trials[20:])

    assert late_times(sampler) < 0.5 * late_times("random")


def test_gp_leaves_its_random_start():
    if not os.environ.get("CI"):
        pytest.importorskip("scipy")
        pytest.importorskip("torch")
    # Each of eight switches that is on costs a microsecond, so a random point takes 5 µs and the best 1.
    points = [dict(zip("abcdefgh", bits, strict=True)) for bits in itertools.product([0, 1], repeat=8)]
    name = write([result(point, 1 + sum(point.values()), "us") for point in points])
    times = [trial.time_us for trial in bn3dlab.replay(name, trials=16, sampler="gp").trials]
    assert len(times) == 16 and fmean(times[10:]) < 3 < fmean(times[:10])


@pytest.mark.parametrize("listed", [True, False])
def test_a_large_study_costs_a_proposal_no_more_than_a_small_one(monkeypatch, listed):
    values = {"a": list(range(30)), "b": list(range(30)), "c": list(range(8))}
    points = [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]
    goal = SimpleNamespace(values=values, default=points[0], allows=lambda config: True, has_constants=False)
    sampler = sampler_for(goal, Space(len(points), points if listed else []), [], 0)
    tried = random.Random(0).sample(points, 2000)
    told = [Trial(point, "ok", 1 + sum(point.values())) for point in tried]
    sizes, real = [], surrogate.expected_improvement

    def watched(tables, seen, scores, candidates):
        sizes.append((len(seen), len(candidates)))
        return real(tables, seen, scores, candidates)

    monkeypatch.setattr(surrogate, "expected_improvement", watched)
    proposal = sampler.propose(told)
    assert proposal not in tried and sum(proposal.values()) <= 4
    assert sizes[0][0] == 150 and sizes[0][1] <= 2000
