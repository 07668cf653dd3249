"""The faults that a review of upstream's second kernel found, planted in ours."""

import ml_dtypes
import numpy as np
import pytest
from norm_support import BACKWARD, assert_within_limits, bits, inputs_for
from support import BN, DTYPES, edit

import bn3dlab
from bn3dlab import faults

CATALOGUE = faults.catalogue()
WASTEFUL = [name for name, fault in CATALOGUE.items() if fault["caught_by"] == "counts"]


@pytest.mark.parametrize("name", sorted(CATALOGUE.keys() - WASTEFUL))
def test_each_fault_is_caught_and_its_twin_is_clean(name):
    assert faults.plant(name).caught_by[0] == CATALOGUE[name]["caught_by"]
    assert faults.plant(name, sound=True).caught_by == (["refusal"] if name.startswith("odd_rows") else [])


@pytest.mark.parametrize("name", ["offset_in_32_bits", "borrowed_scratch", "too_many_repeats"])
def test_those_that_depend_on_the_chips_size_show_on_the_910b_too(name):
    assert faults.plant(name, chip="ascend910b").caught_by[0] == CATALOGUE[name]["caught_by"]


def test_what_hides_two_of_them():
    assert faults.plant("unbuilt", dropout_ratio=0.0).caught_by == []
    assert faults.plant("unordered_scalar_read", auto_sync=True).caught_by == []


def test_wasted_work_shows_in_the_counts():
    sound, reloading, tiny = faults.plant(WASTEFUL[0], sound=True).trace, *(faults.plant(n).trace for n in WASTEFUL)
    assert bits(sound.outputs.values()) == bits(reloading.outputs.values()) == bits(tiny.outputs.values())
    pipes = [run.run.launches[0].pipes for run in (sound, reloading, tiny)]
    assert pipes[1]["MTE2"].bytes - pipes[0]["MTE2"].bytes == 128 * 2 * 64 * 2  # blocks, two vectors, C, fp16
    assert pipes[2]["V"].instructions > 4 * pipes[0]["V"].instructions


def test_the_row_at_element_2_to_the_31_is_right(kernels):
    """Only the last row runs, so nearly all of the 21 GB stay unmapped."""
    file, *harness = CATALOGUE["offset_in_32_bits"]["harness"][0]
    edit(kernels / BACKWARD / "ascend" / file, *harness)
    rows, row = 4_194_305, inputs_for((1, 512), "bf16")
    inputs = {name: row[name] for name in ("weight", "bias")}
    try:
        for name in ("d_out", "x", "u", "mean", "var"):
            inputs[name] = np.zeros((rows, *row[name].shape[1:]), row[name].dtype)
            inputs[name][-1] = row[name][0]
        out = (*np.zeros((2, rows, 512), ml_dtypes.bfloat16), *np.zeros((2, 512), np.float32))
    except MemoryError:
        pytest.skip("this system maps no memory lazily")
    config = {"cores": 51, "block_rows": 8}
    bn3dlab.norm_multiply_dropout_backward(**inputs, merge="atomic", backend="sim", config=config, out=out)
    assert_within_limits([out[0][-1:], out[1][-1:], *out[2:]], row)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("sums.h", "AscendC::SyncAll();  // before the first atomic add", ""),
        ("sums.h", "AscendC::SyncAll();  // before any share is read", ""),
        ("sums.h", "Await<HardEvent::MTE2_V>();", ""),
        ("sums.h", "Await<HardEvent::V_MTE3>();  // for the band", ""),
        ("norm_backward.h", "inQueue_.EnQue(buffer);\n        buffer = inQueue_.DeQue<T>();", ""),
        ("norm_backward.h", "outQueue_.EnQue(out);\n        out = outQueue_.DeQue<T>();", ""),
        ("../../include/ascend.h", "AscendC::PipeBarrier<PIPE_V>();", ""),
    ],
)
def test_each_synchronisation_is_needed(kernels, file, old, new):
    edit(kernels / BACKWARD / "ascend" / file, old, new)
    merge = "atomic" if "atomic" in old else "ordered"
    run = bn3dlab.trace(BACKWARD, shape=(100, 64), merge=merge, chip="ascend910b", auto_sync=False)
    assert "race" in {finding.kind for finding in run.findings}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_instance_builds_without_a_warning(monkeypatch, dtype):
    monkeypatch.setenv("BN3DLAB_CXXFLAGS", "-Wall -Wextra -Wshadow -Werror")
    norm = [{"dropout_ratio": ratio, "chip": chip} for ratio in (0, 0.5) for chip in ("ascend950", "ascend910b")]
    batchnorm = [{"repair": "full"}, {"repair": "inf"}, {"arithmetic": "folded"}]
    for operator, shape, variants in (BACKWARD, (4, 64), norm), (BN, (2, 3, 4, 5, 6), batchnorm):
        for options in variants:
            assert bn3dlab.trace(operator, shape=shape, dtype=dtype, **options).findings == []


def test_a_planted_fault_names_its_files_by_short_paths():
    assert [message.partition(":")[0] for message in faults.plant("odd_rows_let_through").messages] == [
        "sums.h",
        "include/ascend.h",
    ]
