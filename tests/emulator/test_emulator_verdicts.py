"""What is a finding, what only a warning, and what is right."""

import functools
import os
import subprocess

import numpy as np
import pytest
from support import ROOT

from bn3dlab import emulator
from bn3dlab.emulator import builds, results

SOURCE = ROOT / "tests/programs/verdicts.asc"
X = np.arange(64.0)
# For each kernel: its findings, its warnings and its result, if that is defined.
ON_BOTH = {
    "harmless_overread": ([], ["overread"], 2 * X + 64),
    "used_overread": (["uninitialised"], ["overread"], 2 * X + 96),
    "harmless_broadcast": ([], ["overread"], X // 8 + 56),
    "used_broadcast": (["uninitialised"], ["overread"], X // 8 + 64),
    "overwrite": (["out-of-bounds"] * 2, [], X + 1),
    "unused_scalars": ([], ["overread"], X),
    "scalar_past_buffer": (["out-of-bounds"], ["overread"], 0 * X + 64),
    "unwritten_into_padding": ([], [], X),
    "unwritten_branch": (["uninitialised"], [], None),
    "small_scratch": (["capacity"], [], 1 / (1 + np.exp(-X))),
    "least_scratch": ([], [], 1 / (1 + np.exp(-X))),
    "small_row_scratch": (["capacity"], [], None),
    "least_row_scratch": ([], [], [*X.reshape(4, 16).sum(0), *X[16:]]),
    "through_queue": ([], [], X),
    "empty_copy": ([], ["empty-copy"], X),
    "spellings": ([], [], [6, -1, *X[:-2]]),
    "infinity": ([], [], np.where(X, np.inf, 0)),
}
WITH_REGISTERS = {
    "branch_then_function": ([], ["scalar-order"], X),
    "register_overwrite": (["out-of-bounds"] * 2, [], X),
    "harmless_gather": ([], ["overread"], X + 1),
    "used_gather": (["uninitialised"], ["overread"], X + 1),
    "one_lane": ([], [], X),
    "all_lanes": (["uninitialised"], [], None),
    "early_load": (["race"], [], X),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    @functools.cache
    def build(chip):
        path = tmp_path_factory.mktemp(chip) / "program"
        builds.program([SOURCE], path, builds.Options({}, chip=chip))
        return path

    return build


@pytest.mark.parametrize(
    ("chip", "name"),
    [*(("ascend910b", name) for name in ON_BOTH), *(("ascend950", name) for name in ON_BOTH | WITH_REGISTERS)],
)
def test_a_kernel_gets_its_findings_its_warnings_and_the_values_of_a_card(program, tmp_path, chip, name):
    findings, warnings, values = (ON_BOTH | WITH_REGISTERS)[name]
    report = tmp_path / "report"
    environment = os.environ | {
        "BN3DLAB_EMULATOR_REPORT": str(report),
        "BN3DLAB_EMULATOR_OPTIONS": " values=1 timeline=0",
    }
    printed = subprocess.check_output([program(chip), name], env=environment, text=True)
    run = results.parse(report.read_bytes())
    assert ([each.kind for each in run.findings], [each.kind for each in run.warnings]) == (findings, warnings), run
    if values is not None:
        np.testing.assert_allclose([*map(float, printed.split())], values, rtol=1e-5)


def test_a_warning_is_shown_and_fails_nothing():
    run = emulator.emulate(SOURCE, arguments=["harmless_overread"])
    (warning,) = (each for each in run.warnings if each.kind == "overread")
    assert run.passed
    assert f"{SOURCE}:{warning.line}: warning: Add at" in str(warning)
    assert "128 bytes past" in run.to_dict()["warnings"][-1]["message"]


def test_a_buffer_that_is_freed_twice_is_called_so(tmp_path):
    (source := tmp_path / "twice.asc").write_text("""#include "kernel_operator.h"
__global__ __vector__ void twice() {
    AscendC::TPipe pipe;
    AscendC::TQue<AscendC::TPosition::VECIN, 1> queue;
    pipe.InitBuffer(queue, 1, 32);
    auto tile = queue.AllocTensor<float>();
    queue.FreeTensor(tile);
    queue.FreeTensor(tile);
}
int main() { twice<<<1>>>(); }
""")
    (finding,) = emulator.emulate(source).findings
    assert (finding.kind, finding.line) == ("flag", 8)
    assert "frees its buffer twice" in finding.message
