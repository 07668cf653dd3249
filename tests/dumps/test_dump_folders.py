"""No output lies in a dump unseen, whichever tool wrote it and whichever kernel it is for."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from norm_support import BACKWARD
from own_kernels import kernel
from support import BN, DTYPES, chain, cli

import bn3dlab
from bn3dlab.dumps import formats, reader

SHAPE = (2, 3, 4, 5, 6)


def write(name, content):
    path = Path("dump", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        np.save(path, content)


def save(arrays):
    for name, array in arrays.items():
        write(f"{name}.npy", array)


def check(operator=BN, **keywords):
    return bn3dlab.check(operator, tensors="dump", progress=False, **keywords)


def read(operator=BN, source="dump", **options):
    return reader.read(bn3dlab.operators.find(operator), source, None, None, options)


@pytest.fixture
def y():
    """The right output, for a dump that so far holds only the inputs."""
    save(inputs := bn3dlab.make_inputs(BN, shape=SHAPE))
    return chain(inputs)


@pytest.mark.parametrize("name", ["y.npy", "npu/y.npy", "a/b/c/d/Y.npy", ".run/output_y.npy", "card/y.bin"])
def test_an_output_is_judged_at_any_depth(y, name):
    for output, passed in (y, True), (y + 1, False):
        write(name, output.tobytes() if name.endswith(".bin") else output)
        report = check()
        assert report.passed == passed and f"y is dump/{name}." in report.notes


STRAYS = {
    "result.bin": bytes(100),
    "run/1/result.bin": b"",
    "out.dat": b"",
    "out": np.ones(720, np.float16).tobytes(),
    "out.raw": b"\xff" * 2880,
    "out.data": b"AAAA" * 5,
    "out.txt": b"1.5e-01 -2.0 nan\n" * 240,
    "out.json": b"[[0.5, 1.5], [2.5, 3.5]]",
    "y.txt": b"",
    "y.bin.gz": b"\x1f\x8b\x08\x00",
    "short.npy": np.ones(7),
    "empty.npy": np.ones(0),
    "more/results.npz": b"PK",
    "golden/y.npy": np.ones(SHAPE, np.float32),
    "GoldenData/y.npy": np.ones(SHAPE, np.float32),
    "golden/y.raw": bytes(2880),
    "y_ref.npy": np.ones(SHAPE, np.float32),
    "tiling.bin": bytes(64),
    "y_npu.npy": np.ones(7),
    "card.npy": np.ones(720),
    "words.npy": np.ones(720).astype(str),
    "card.raw": bytes(2880),
    "npu_vs_ref/y.npy": np.ones(SHAPE, np.float32),
    "output_0.pb": b"\x08\x02" + bytes(2880),
    "result.txt": b"y = 0.12\n" * 720,
}
NO_RIVALS = {"short.npy", "empty.npy", "tiling.bin"}
NO_RIVALS |= {"golden/y.npy", "GoldenData/y.npy", "golden/y.raw", "y_ref.npy"}


@pytest.mark.parametrize("name", STRAYS)
def test_a_tensor_that_nothing_accounts_for_is_refused(y, name):
    write(name, STRAYS[name])
    with pytest.raises(bn3dlab.InputError, match=f"^dump/{name} .* y, which the dump lacks"):
        check(require_outputs=False)
    write("y.npy", y)
    if name in NO_RIVALS:
        assert list(read().outputs) == ["y"]
    else:
        with pytest.raises(bn3dlab.InputError, match=f"^dump/{name} may be y, .* so may dump/y.npy"):
            read()


@pytest.mark.parametrize(("file", "key"), [("golden.npz", "y"), ("Expected.npz", "y"), ("all.npz", "golden/y")])
def test_a_reference_in_an_archive_is_never_judged(y, file, key):
    np.savez(f"dump/{file}", **{key: y})
    with pytest.raises(bn3dlab.InputError, match=f"^{key} in dump/{file} .* may be y, which the dump lacks"):
        check(require_outputs=False)
    write("y.npy", y + 1)
    assert not check().passed


def test_a_log_is_no_output(y):
    write("output/y.log", b"0.5\n" * 720)
    assert read().lacking == ["y"]
    with pytest.raises(bn3dlab.InputError, match="lacks y"):
        check(require_outputs=True)


def test_outputs_can_be_required(y):
    for source in (["--tensors", "dump"], ["--shape", "1,2,1,2,2"]):
        done = cli("check", BN, *source, "--require-outputs")
        assert done.exit_code == 2 and "required" in done.stderr
    write("y.npy", y)
    assert check(require_outputs=True).passed
    inputs = bn3dlab.make_inputs(BACKWARD, shape=(9, 24))
    with pytest.raises(bn3dlab.InputError, match="lacks d_u, d_weight, d_bias"):
        bn3dlab.check(BACKWARD, tensors={**inputs, "d_x": inputs["x"]}, require_outputs=True)


def test_eps_is_epsilon(y):
    save({"eps": 0.25})
    assert read().case.options["epsilon"] == 0.25


def test_words_and_pictures_beside_the_tensors_are_fine(y):
    write("README", "说明\n".encode("gbk"))
    write("logs/y.log", "core 1 is done\n".encode("utf-16"))
    write("logs/train.log", b"2025-01-02 10:11:12,345 step 1 loss 0.25\n" * 200)
    write("logs/empty.log", b"")
    write("nohup.out", b"\x1b[1mlaunched 8 cores\x1b[0m\n")
    write("add_npu", b"\x7fELF\0")
    write("tiling.json", b'{"cores": 8}')
    write("y.png", b"\x89PNG\0\0")
    write("._y.npy", b"\0\5")
    write("step.npy", np.array(3))
    Path("dump/logs/up").symlink_to("..")
    assert read().outputs == {}
    write("y.npy", y)
    assert list(read().outputs) == ["y"]


def test_inputs_come_from_the_usual_folders_first(y):
    write("old/x.npy", y)
    write("output/y.npy", y)
    Path("dump/grads.npy").rename("dump/output/grads.npy")
    assert check().passed


def test_links_and_archives_hide_nothing(y):
    np.savez("inputs.npz", **read().inputs)
    with zipfile.ZipFile("inputs.npz", "a") as archive:
        archive.writestr("result.bin", y.tobytes())
    with pytest.raises(bn3dlab.InputError, match=r"result\.bin in inputs\.npz"):
        read(source="inputs.npz")
    Path("dump/card").symlink_to("../elsewhere")
    with pytest.raises(bn3dlab.InputError, match=r"dump/card .*broken link"):
        read()
    write("../elsewhere/y.npy", y + 1)
    assert not check().passed
    write("y.npy", y)
    with pytest.raises(bn3dlab.InputError, match="y is in the dump twice"):
        read()


def test_with_only_some_outputs_a_stray_tensor_is_refused_too():
    inputs = bn3dlab.make_inputs(BACKWARD, shape=(9, 24))
    save({**inputs, "d_x": inputs["x"]})
    assert list(read(BACKWARD).outputs) == ["d_x"]
    write("out/dw.bin", bytes(10))
    with pytest.raises(bn3dlab.InputError, match=r"dw\.bin .*d_weight"):
        read(BACKWARD)


def test_the_walk_has_a_limit(y, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILES", 6)
    with pytest.raises(bn3dlab.InputError, match="limit of 6 files"):
        check()


def test_a_missing_path_says_where_it_was_sought():
    with pytest.raises(bn3dlab.InputError, match=f"Sought: {Path.cwd()}/dump"):
        check()


def test_a_dump_tells_its_source_and_the_options_that_came_from_it(y):
    save({"epsilon": 0.25, "layout": "NCDHW"})
    notes = ["layout is NCDHW, from the dump.", "epsilon is 0.25, from the dump."]
    assert (read().source, read().notes[:-1]) == ("dump", notes)
    overridden = read(epsilon=0.5)
    assert (overridden.case.options["epsilon"], overridden.notes[:-1]) == (0.5, notes[:1])
    assert read(source=read().inputs).source == "tensors"


def test_a_capture_is_known_by_its_version(y):
    assert not read().is_capture
    save({"bn3dlab_dump_version": 1})
    assert read().is_capture


def atb_bytes(array):
    code = {"float32": 0, "float16": 1, "int32": 3, "bfloat16": 27}[array.dtype.name]
    lines = ["$Version=1.0", "$Object.Count=1", f"$Object.Length={array.nbytes}", "format=2", f"dtype={code}"]
    return "\n".join([*lines, f"dims={','.join(map(str, array.shape))}", "$End=1\n"]).encode() + array.tobytes()


def atb(side, slot, array):
    write(f"after/{side}tensor{slot}.bin", atb_bytes(array))
    write(f"before/{side}tensor{slot}.bin", atb_bytes(array if side == "in" else np.zeros_like(array)))


def mindspore(side, slot, array, name="Grad-op12"):
    stem = f"0/Grad.Default_net.1_{name}.4.0.16231243696135{slot}.{side}put.{slot}.DefaultFormat.{array.dtype.name}"
    write(f"{stem}.npy", array.astype(np.float32) if array.dtype == DTYPES["bf16"] else array)
    write("0/statistic.csv", b"Op Type,Op Name,Task ID\n")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tool", [atb, mindspore])
def test_other_tools_dumps(tool, dtype):
    inputs = bn3dlab.make_inputs(BN, shape=SHAPE, dtype=dtype)
    for slot, array in enumerate(inputs.values()):
        tool("in", slot, array)
    tool("out", 0, y := chain(inputs))
    assert check().passed and read().case.dtype == dtype
    y[1, 2, 3, 4, 5] += 1
    tool("out", 0, y)
    assert check().outputs["y"].worst_index == (1, 2, 3, 4, 5)
    assert not check().passed


def test_other_tools_bad_dumps(y):
    whole = atb_bytes(y)
    for content, cause in (whole[:-4], "is truncated"), (whole.replace(b"dtype=0", b"dtype=99"), "known dtype: 99"):
        write("after/outtensor0.bin", content)
        with pytest.raises(bn3dlab.InputError, match=rf"outtensor0\.bin .*{cause}"):
            read()
    Path("dump/after/outtensor0.bin").unlink()
    write("Grad.op1.0.0.1.output.0.DefaultFormat.bfloat16.npy", y)
    with pytest.raises(bn3dlab.InputError, match="values that bf16 cannot"):
        read()
    mindspore("in", 0, y, name="Add-op3")
    with pytest.raises(bn3dlab.InputError, match=r"2 launches.*Add-op3"):
        read()


@pytest.mark.parametrize("form", ["names", "folders", "slots"])
@pytest.mark.parametrize(("name", "output"), [("quantise", "q"), ("decay", "state"), ("row_scale", "y")])
def test_a_dump_of_an_own_kernel(name, output, form):
    own = kernel(name)
    case = own.case((5, 16), "fp16")
    inputs, outputs = own.make_inputs(case, 1), own.make_outputs(case)
    for piece in own.expect(case, inputs, "cpu"):
        outputs[piece.output].reshape(-1)[:] = piece.value
    for passed in (True, False):
        for side, arrays in ("in", inputs), ("out", outputs):
            for slot, (key, array) in enumerate(arrays.items()):
                if form == "slots":
                    mindspore(side, slot, array)
                else:
                    write(f"{side}put{'_' if form == 'names' else '/'}{key}.npy", array)
        report = check(own)
        assert (report.passed, list(report.outputs)) == (passed, list(outputs))
        outputs[output][2, 3] += 100


def test_an_own_kernels_names_may_be_alike():
    own = kernel(
        "row_sum",
        inputs=lambda case, rng: {"input_scale": np.ones(case.shape, "f4"), "scale": np.ones(3, np.int16)},
        golden=lambda input_scale, scale: {"output_scale": input_scale * scale.sum()},
    )
    save(own.make_inputs(own.case((4, 8)), 0))
    assert read(own).outputs == {}
    write("output_scale.npy", np.full((4, 8), 3, "f4"))
    assert check(own).passed
    write("output_scale.npy", np.ones((4, 8), "f4"))
    assert not check(own).passed
