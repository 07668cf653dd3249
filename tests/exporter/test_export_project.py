"""`export --format ops-nn`. The proof is the round trip: `adopt` takes the export as a stranger's project."""

import re
from pathlib import Path

import numpy as np
import own_kernels
import pytest
from support import BN, ROOT, cli, cli_json, edit

import bn3dlab
from bn3dlab.exporter.bundle import Run, describe_tensors
from bn3dlab.exporter.golden import golden_file

NORM = "norm_multiply_dropout_backward"


def adopted(folder):
    for file in folder.rglob("*"):
        if file.is_file() and file.name != "export.json":
            assert "bn3dlab" not in file.read_text().lower(), file
    return bn3dlab.adopt(folder, "exported").name


def first_rows(folder, count):
    (file,) = folder.glob("tests/st/*/ttk_kernel_*.csv")
    return [line.partition(",")[0] for line in file.read_text().splitlines()[1 : count + 1]]


@pytest.mark.parametrize(
    ("name", "chip", "case", "worse"),
    [
        (BN, "ascend950", {"shape": (2, 4, 6, 9, 16), "dtype": "bf16", "layout": "NDHWC"}, {"tile": 64, "unroll": 4}),
        (
            NORM,
            "ascend910b",
            {"shape": (96, 256), "dtype": "fp16", "dropout_ratio": 0.25},
            {"block_rows": 3, "cores": 2},
        ),
    ],
)
def test_our_operators_come_back_right_and_with_the_tuned_tiling(name, chip, case, worse):
    bn3dlab.tune(name, **case, backend="sim", chip=chip, trials=1)
    # A winner that no rule would choose shows whose tiling runs.
    table = Path("tuning_results/tuned.json")
    for knob, value in worse.items():
        table.write_text(re.sub(rf'"{knob}": \d+', f'"{knob}": {value}', table.read_text()))
    folder = Path(cli_json("export", name, "--format", "ops-nn", "--out", "out", "--budget", 1)["folder"])
    assert folder == Path("out", name).resolve()
    assert all((folder / file).is_file() for file in ("CMakeLists.txt", f"op_graph/{name}_proto.h"))
    assert (folder / "op_kernel/arch22").is_dir() and (folder / "op_kernel/arch35").is_dir()
    assert re.search(rf"tuned_0\S+ \| {chip} \| .* \| modelled \|", (folder / "README.md").read_text())

    builds = 3 if name == NORM else 1
    for each in ("ascend950", "ascend910b"):
        assert (folder / "README.md").read_text().count(f"rule of {name} on an emulated {each}") == builds
    assert 'AddConfig("ascend910_93"' in (folder / f"op_host/{name}_def.cpp").read_text()
    assert "ascend910_93" in (folder / "op_kernel/CMakeLists.txt").read_text()
    for file in (f"test_{name}_infershape.cpp", *(f"{arch}/test_{name}_tiling.cpp" for arch in ("arch22", "arch35"))):
        assert ", tuned_0_" in (folder / "tests/ut/op_host" / file).read_text()

    exported = adopted(folder)
    checked = bn3dlab.check_cases(exported, "own", backend="sim", chip=chip)
    assert checked.passed and len(checked.cases) >= 10, checked
    (row,) = first_rows(folder, 1)
    there, here = bn3dlab.trace(exported, testcase=row, chip=chip), bn3dlab.trace(name, **case, chip=chip)
    by_rule = bn3dlab.trace(name, **case, chip=chip, config="default")
    # Only the project pays for copying its tiling data, which is among the fixed costs.
    there_us, here_us, by_rule_us = (run.explanation.account.running_us for run in (there, here, by_rule))
    assert there_us == pytest.approx(here_us, rel=0.02) and there_us != pytest.approx(by_rule_us, rel=0.02)
    other = "ascend910b" if chip == "ascend950" else "ascend950"
    assert bn3dlab.check(exported, testcase=row, backend="sim", chip=other).passed
    assert bn3dlab.check(exported, shape=(3, 2, 5, 3, 8), dtype=case["dtype"], backend="sim", chip=chip).passed

    # The golden's inputs must make every term count.
    term = "data.columns));" if name == NORM else "(num))"
    edit(folder / "op_host/host.h", term, term.replace(")", " + 1)", 1) if name == NORM else "(num + 9))")
    assert not bn3dlab.check(exported, testcase=row, backend="sim", chip=chip).passed


@pytest.mark.parametrize("name", ["decay", "softmax"])
def test_a_users_kernel_comes_back_right_on_its_tuned_cases(name):
    kernel = own_kernels.kernel(name, knobs={"cores": [3], **({"RECIPROCAL": [True]} if name == "softmax" else {})})
    for shape in [own_kernels.SHAPE, (5, 64)]:
        bn3dlab.tune(kernel, shape=shape, backend="sim", trials=1)
    exported = adopted(bn3dlab.export(kernel, format="ops-nn").folder)
    checked = bn3dlab.check_cases(exported, "own", backend="sim")
    assert checked.passed and len(checked.cases) == 2, checked
    assert bn3dlab.trace(exported, shape=(5, 64)).tiling["cores"] == 3
    assert "were not tuned" in cli("check", exported, "--shape", "6,64", "--backend", "sim").output


def head(**changes):
    given = {
        "inputs": lambda case, rng: {"x": rng.normal(size=case.elements).astype("f4")},
        "golden": lambda x, k, label: {"y": 2 * x[:k]},
        "launch": lambda case, config: {**config, "arguments": ["x", "y", {"k": case.options["k"]}, 0]},
        "knobs": {"blocks": [1], "tiling_key": [7]},
    }
    options = {"k": 8, "label": 'a "|`\\ \N{ROCKET}'}
    return bn3dlab.Kernel("scale", ROOT / "tests/exporter/head.asc", "scale", options=options, **given | changes)


def test_a_kernel_with_the_vendors_names_comes_back_on_each_chip_and_with_the_shapes_of_its_attributes():
    kernel = head()
    for shape, k, chip in [((4, 8), 8, "950"), ((32,), 8, "950"), ((32,), 16, "910b")]:
        bn3dlab.tune(kernel, shape=shape, k=k, backend="sim", chip=f"ascend{chip}", trials=1)
    written = bn3dlab.export(kernel, format="ops-nn")
    assert "Left out scale 4x8" in written.notes[0] and "own --chip ascend910b" in repr(written)
    exported = adopted(written.folder)
    checked = bn3dlab.check_cases(exported, "own", backend="sim")
    assert checked.passed and len(checked.cases) == 2, checked
    # Another k than the row's, so infershape gives the output's shape.
    operator = bn3dlab.operators.find(exported)
    case = operator.case(None, testcase=first_rows(written.folder, 2)[1], k=8)
    assert operator.outputs(case)[0].shape == (8,)


def test_a_golden_that_would_not_stand_alone_is_refused():
    def _case(x):
        return 2 * x

    def imports(x, k):
        import support

        return {"y": 2 * x[:k] if support else x}

    for golden, reason in [
        (lambda x, k: {"y": _case(x[:k])}, "the name _case"),
        (imports, "imports support"),
        (lambda x, k, case: {"y": 2 * x[:k] + 0 * len(case.to_dict())}, "raises AttributeError"),
        (lambda x, k, case: {"y": (2 if hasattr(case, "to_dict") else 3) * x[:k]}, "another y"),
    ]:
        kernel = head(golden=golden)
        case = kernel.case((32,))
        with pytest.raises(bn3dlab.InputError, match=reason):
            golden_file(kernel, [Run(case)], describe_tensors(kernel, [case]))


def test_what_cannot_be_a_project_gets_the_reason_and_writes_nothing():
    def refusal(kernel):
        bn3dlab.tune(kernel, shape=(5, 64), backend="sim", trials=1)
        with pytest.raises(bn3dlab.InputError) as raised:
            bn3dlab.export(kernel, format="ops-nn", out="out")
        return str(raised.value)

    assert "2 launches" in refusal(own_kernels.kernel("column_sum"))
    generator = np.random.default_rng(0)
    assert "It uses generator" in refusal(
        own_kernels.kernel("row_sum", golden=lambda x: {"y": x.sum(1) if generator else x})
    )
    assert "Did you mean 'ops-nn'" in cli("export", "--format", "ops_nn").output
    assert not Path("out").exists()
