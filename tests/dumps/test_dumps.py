"""Dumps as people really save them."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from norm_support import BACKWARD
from support import BN, DTYPES, chain, cli, cli_json

import bn3dlab
from bn3dlab.core.tensors import to_torch
from bn3dlab.dumps import reader

SHAPE = (2, 3, 4, 5, 6)


def tensors(dtype="fp32", shape=SHAPE):
    inputs = bn3dlab.make_inputs(BN, shape=shape, dtype=dtype)
    return {**inputs, "y": chain(inputs)}


def folder(arrays, write):
    Path("dump").mkdir()
    for name, array in arrays.items():
        write(f"dump/{name}", array)
    return ["dump"]


def npz(arrays, save=np.savez):
    save("dump.npz", **arrays)
    return ["dump.npz"]


def with_torch(arrays, save, name):
    save({key: to_torch(array).clone() for key, array in arrays.items()}, name)
    return [name]


def raw(arrays):
    dtype = next(name for name, kind in DTYPES.items() if arrays["x"].dtype == kind)
    return [*folder(arrays, lambda name, a: a.tofile(f"{name}.bin")), "--shape", "2,3,4,5,6", "--dtype", dtype]


def as_bits(array):
    return array.view(np.uint16) if array.dtype == DTYPES["bf16"] else array


WRITERS = {
    "npz": npz,
    "compressed": lambda arrays: npz(arrays, np.savez_compressed),
    "npy": lambda arrays: folder(arrays, np.save),
    "safetensors": lambda arrays: with_torch(arrays, safetensors.torch.save_file, "dump.safetensors"),
    "pt": lambda arrays: with_torch(arrays, torch.save, "dump.pt"),
    "bin": raw,
    "uint16, upper case": lambda arrays: npz({name.upper(): as_bits(a) for name, a in arrays.items()}),
    "5-D parameters": lambda arrays: npz(
        {n: a.reshape(1, 3, 1, 1, 1) if a.ndim == 1 else a for n, a in arrays.items()}
    ),
    "Fortran order": lambda arrays: npz({name: np.asfortranarray(as_bits(a)) for name, a in arrays.items()}),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("writer", WRITERS)
def test_every_form_gives_the_same_report(writer, dtype):
    arrays = tensors(dtype)
    arrays["y"][1, 2, 3, 4, 5] += 1
    clean = bn3dlab.check(BN, tensors=arrays).outputs["y"]
    report = cli_json("check", BN, "--tensors", *WRITERS[writer](arrays), status=1)
    assert (report["dtype"], report["outputs"]["y"]["worst_index"]) == (dtype, [1, 2, 3, 4, 5])
    assert (report["outputs"]["y"]["max_units"], report["outputs"]["y"]["over_limit"]) == (clean.max_units, 1)


@pytest.mark.parametrize("writer", ["npz", "compressed", "npy", "safetensors", "pt", "Fortran order"])
def test_a_large_tensor_is_mapped_and_not_read(writer):
    arrays = tensors("bf16", (2, 3, 16, 128, 128))
    (source,) = WRITERS[writer](arrays)
    operator = bn3dlab.operators.find(BN)
    tracemalloc.start()
    try:
        dump = reader.read(operator, source, None, None, {})
        assert tracemalloc.get_traced_memory()[1] < arrays["y"].nbytes
    finally:
        tracemalloc.stop()
    assert all(array.tobytes() == arrays[name].tobytes() for name, array in (dump.inputs | dump.outputs).items())


def test_safetensors_of_other_dtypes_do_not_shift_the_rest():
    arrays = tensors()
    others = {"a": torch.ones(3, dtype=torch.float8_e4m3fn), "b": torch.ones(5, dtype=torch.bool), "c": torch.ones(0)}
    others["epsilon"] = torch.tensor(0.5, dtype=torch.float64)
    safetensors.torch.save_file({name: to_torch(a).clone() for name, a in arrays.items()} | others, "dump.safetensors")
    dump = reader.read(bn3dlab.operators.find(BN), "dump.safetensors", None, None, {})
    assert dump.case.options["epsilon"] == 0.5 and np.array_equal(dump.outputs["y"], arrays["y"])


def test_a_second_array_in_one_file_is_refused():
    folder(arrays := tensors(), np.save)
    with Path("dump/y.npy").open("ab") as file:
        np.save(file, arrays["y"] + 1)
    with pytest.raises(bn3dlab.InputError, match=r"y\.npy is mis-sized"):
        bn3dlab.check(BN, tensors="dump")


@pytest.mark.parametrize("writer", ["npz", "compressed", "npy", "safetensors", "pt", "bin"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_truncated_file_is_named(writer, kept):
    arguments = WRITERS[writer](tensors())
    file = Path(arguments[0]) if "." in arguments[0] else next(Path("dump").glob("x.*"))
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    done = cli("check", BN, "--tensors", *arguments)
    assert done.exit_code == 2 and str(file) in done.stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop("scale"), "also needs scale"),
        (lambda t: t.update(scale=t["scale"][:2]), "expected (3,)"),
        (lambda t: t.update(y=t["y"].transpose(0, 2, 3, 4, 1)), "in layout NCDHW (see --layout"),
        (lambda t: t.update(x=t["x"].astype(float)), "dtype float64"),
        (lambda t: t.update(result=t.pop("y")), "may be y"),
        (lambda t: t.update(X=t["x"]), "twice"),
    ],
)
def test_a_bad_dump_is_refused_with_its_cause(change, cause):
    change(arrays := tensors())
    done = cli("check", BN, "--tensors", *npz(arrays))
    assert done.exit_code == 2 and "dump.npz" in done.stderr and cause in done.stderr


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("dx.npy", 1000, "cannot be read"),
        ("output_0.bin", 2880 + 24, "nothing accounts for"),
        ("y.raw", 8, "may be y"),
        ("outputs/y.bin", 8, "truncated"),
    ],
)
def test_an_output_that_cannot_be_read_is_not_replaced_by_ours(name, size, cause):
    folder({key: array for key, array in tensors().items() if key != "y"}, np.save)
    Path("dump/notes.txt").write_text("from the card")
    assert bn3dlab.check(BN, tensors="dump", require_outputs=False).to_dict()["backend"] == "cpu"
    Path("dump/outputs").mkdir()
    Path("dump", name).write_bytes(bytes(size))
    with pytest.raises(bn3dlab.InputError, match=f"{name}.*{cause}"):
        bn3dlab.check(BN, tensors="dump", require_outputs=False)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_nothing_is_unpickled():
    torch.save({"grads": Trap()}, "a.pt")
    Path("b.pt").write_bytes(pickle.dumps(Trap()))
    np.savez("c.npz", **{**tensors(), "grads": np.array([Trap()])})
    for name in ("a.pt", "b.pt", "c.npz"):
        assert cli("check", BN, "--tensors", name).exit_code == 2
    assert not Path("sprung").exists()


def test_without_outputs_our_kernel_is_judged_and_some_outputs_are_enough():
    inputs = bn3dlab.make_inputs(BACKWARD, shape=(9, 24), dtype="bf16", dropout_ratio=0.25)

    def judged(arrays, **options):
        return bn3dlab.check(BACKWARD, tensors=npz(arrays)[0], require_outputs=False, **options).to_dict()

    ours = judged(inputs, dropout_ratio=0.25)
    assert (ours["backend"], len(ours["outputs"])) == ("cpu", 4)
    d_x = bn3dlab.norm_multiply_dropout_backward(**inputs, dropout_ratio=0.25).d_x
    theirs = judged({**inputs, "d_x": d_x}, dropout_ratio=0.25)
    assert (theirs["backend"], list(theirs["outputs"])) == ("dump", ["d_x"])
    assert not judged({**inputs, "d_x": d_x})["passed"]
