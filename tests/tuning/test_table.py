import json
from pathlib import Path

import pytest
from support import BN, python

import bn3dlab
from bn3dlab import backends
from bn3dlab.calls import tuned_table

RESULTS = Path("tuning_results")


def kernel(shape, dtype="fp32", layout=None, backend="sim", **options):
    operator = bn3dlab.operators.find(BN)
    return backends.kernel_for(operator, operator.case(shape, dtype, layout, **options), backend)


def enter(tuned, **knobs):
    RESULTS.mkdir(exist_ok=True)
    tuned_table.record(RESULTS, tuned, {"config": tuned.tiler.complete(knobs)})


def tile(*case, **options):
    return tuned_table.choose(RESULTS, kernel(*case, **options), None)["tile"]


def test_a_winner_serves_its_own_case_alone():
    enter(kernel((2, 64, 4, 14, 14)), tile=1000)
    enter(kernel((8, 64, 4, 14, 14)), tile=3000)
    assert [tile((n, 64, 4, 14, 14), epsilon=0.5) for n in (2, 8)] == [1000, 3000]
    others = [{"dtype": "fp16"}, {"layout": "NDHWC"}, {"arithmetic": "folded"}, {"backend": "cpu"}]
    shapes = [(2, 64, 14, 14, 4), (2, 65, 4, 14, 14), *((n, 64, 4, 14, 14) for n in (1, 3, 4, 6, 33))]
    for other in [*map(kernel, shapes), *(kernel((2, 64, 4, 14, 14), **change) for change in others)]:
        assert tuned_table.choose(RESULTS, other, None) == other.tiler.default


def test_a_search_may_start_from_other_dtypes_and_sizes():
    enter(kernel((64, 64, 4, 14, 14)), tile=3000, cores=8)
    enter(kernel((65, 64, 4, 14, 14)), tile=3000, cores=8)
    enter(kernel((2, 64, 4, 14, 14), "fp16"), tile=2000)
    enter(kernel((2, 64, 4, 14, 14), "bf16"), tile=20480)  # too large for fp32
    enter(kernel((3, 64, 4, 14, 14)), tile=1000)
    enter(kernel((2, 64, 4, 14, 14), backend="cpu"), tile=4000)
    assert [config["tile"] for config in tuned_table.nearest(RESULTS, kernel((2, 64, 4, 14, 14)))] == [1000, 2000, 3000]


def test_a_call_uses_a_winner_without_optuna_or_pandas():
    enter(kernel((2, 3, 4, 5, 6), backend="cpu"), tile=1000)
    code = f"""
        import sys, bn3dlab
        from bn3dlab.backends import BoundKernel as Kernel
        real = Kernel.launcher
        Kernel.launcher = lambda self, config: print(config["tile"]) or real(self, config)
        bn3dlab.{BN}(**bn3dlab.make_inputs("{BN}", shape=(2, 3, 4, 5, 6)))
        print(sorted({{"optuna", "pandas"}} & set(sys.modules)))
    """
    assert python(code).split() == ["1000", "[]"]


def test_a_write_that_runs_out_of_room_leaves_the_table_as_it_was():
    enter(kernel((2, 3, 4, 5, 6)))
    before = tuned_table.path(RESULTS).read_bytes()
    code = f"""
        import pathlib, resource, bn3dlab
        from bn3dlab import backends
        from bn3dlab.calls import tuned_table
        operator = bn3dlab.operators.find("{BN}")
        kernel = backends.kernel_for(operator, operator.case((3, 3, 4, 5, 6), "fp32"), "sim")
        resource.setrlimit(resource.RLIMIT_FSIZE, ({len(before)}, {len(before)}))
        try:
            tuned_table.record(pathlib.Path("{RESULTS}"), kernel, {{"config": kernel.tiler.default}})
        except bn3dlab.StoreError as error:
            print(error)
    """
    assert "tuned.json cannot be written" in python(code)
    assert tuned_table.path(RESULTS).read_bytes() == before
    assert not list(RESULTS.glob("*.tmp"))


@pytest.mark.parametrize(
    "content",
    ["", "[" * 10**5, '{"version": 2, "entries": {}}', json.dumps({"version": 1, "entries": {"a": {"config": {}}}})],
    ids=["empty", "nested", "newer", "no case"],
)
def test_a_damaged_or_newer_table_is_never_overwritten(content):
    RESULTS.mkdir()
    tuned_table.path(RESULTS).write_text(content)
    with pytest.raises(bn3dlab.StoreError, match=r"tuned\.json"):
        enter(kernel((2, 3, 4, 5, 6)))
    assert tuned_table.path(RESULTS).read_text() == content
