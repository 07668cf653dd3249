"""Any integer constant of a source is a knob, and the source stays as it is."""

import re
from pathlib import Path

import pytest
from planted_constants import SIM, SIZES, planted
from support import edit

import bn3dlab
from bn3dlab.operators.constants import Constants


def test_the_knobs_are_found_and_a_winner_that_is_wrong_on_another_shape_gives_way():
    kernel = planted()
    sweep = bn3dlab.tune(kernel, **SIM, find_knobs=True, trials=4)
    assert sweep.best.config == {"TILE": 256, "PASSES": 16} and Path("sizes.h").read_text() == SIZES
    said = "\n".join(sweep.notes)
    assert re.search(r"TILE +sizes.h:2 +256 +\+[\d.]+% +-[\d.]+% +tuned", said)
    assert re.search(r"ROOM +sizes.h:4 +8192 +same +same\n", said)
    assert "BLOCK_BYTES" not in said and "UNUSED" not in said and "Not stored: " in said
    assert bn3dlab.tune(kernel, **SIM, find_knobs=True, trials=4).trials == sweep.trials
    assert [each.study for each in bn3dlab.load_sweeps()] == [sweep.study]


def test_a_finding_keeps_its_line_and_a_name_that_fits_none_or_several_gets_the_candidates():
    kernel = planted()
    with pytest.raises(bn3dlab.HazardError) as caught:
        bn3dlab.check(kernel, **SIM, config={"ROOM": 1 << 20})
    (place,) = {(each.file, each.line) for each in caught.value.findings if each.kind == "capacity"}
    assert place == (str(Path("twice.asc").resolve()), 11)

    with pytest.raises(bn3dlab.InputError, match=r"Did you mean 'PASSES'.*TILE"):
        bn3dlab.tune(kernel, **SIM, knobs={"PASES": [1]})
    with pytest.raises(bn3dlab.InputError, match="TILE must be at least 0"):
        bn3dlab.tune(kernel, **SIM, knobs={"TILE": [-1]})
    edit(Path("twice.asc"), "using namespace", "namespace other { const int TILE = 8; } using namespace")
    with pytest.raises(bn3dlab.InputError, match=r"ambiguous.*TILE@256 \(sizes.h:2\); TILE@8 \(twice.asc:3\)"):
        bn3dlab.tune(kernel, **SIM, knobs=["TILE"])
    assert not Path("tuning_results/studies.db").exists()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("#define N (2 * 8)  // N = 16", "#define N 2048  // N = 16"),
        ("static constexpr uint64_t M = 1, N{16UL};", "static constexpr uint64_t M = 1, N{2048UL};"),
        ("struct S { const static int N = 16 * 1024; };", "struct S { const static int N = 2 * 1024; };"),
        ("constexpr auto N = 0x10;\r\n", "constexpr auto N = 0x800;\r\n"),
        ("constexpr int N = M / sizeof(float);", "constexpr int N = 2048;"),
        ('// const int N = 1;\nconst char* s = "const int N = 1;";', None),
        ("void f(const int N = 4); constexpr float N = 2;", None),
    ],
)
def test_spellings_of_a_constant(before, after):
    (file := Path("a.h").resolve()).write_bytes(before.encode())
    constants = Constants([file], file.parent)
    assert constants.edited(dict.fromkeys(constants.find("N"), 2048)) == ({file: after.encode()} if after else {})
