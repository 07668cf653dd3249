"""Other instruction sets and compilers give the bits of the native build, and compile without a warning."""

import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
from norm_support import BACKWARD, FORWARD, bits, inputs_for
from support import BN, DTYPES, ROOT, assert_chain_bits, need, random_bits

import bn3dlab
from bn3dlab.toolchain import build
from bn3dlab.toolchain.compiler import FLAGS, Compiler

pytestmark = pytest.mark.slow

STRICT = "-Wall -Wextra -Wshadow -Werror"
VARIANTS = [(dtype, arithmetic) for dtype in DTYPES for arithmetic in ("chain", "folded")]
NORM_VARIANTS = [("fp32", 0.3), ("fp16", 0.0), ("bf16", 0.3), ("fp16", 1.0)]
SIBLINGS = {
    "bn3d_training_reduce": {"statistics": "moments"},
    "bn3d_training_update": {},
    "bn3d_training_update_grad": {},
}
each_operator = pytest.mark.parametrize("operator", [BN, BACKWARD, FORWARD, *SIBLINGS])
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


def batchnorm_problems(dtype, arithmetic):
    """All three paths, on ordinary data, on random bits, and on gradients that pass through to every rounding."""
    for shape, layout, pass1_max_c in [
        ((3, 5, 3, 7, 7), "NCDHW", 0),
        ((50, 7, 1, 1, 3), "NCDHW", 0),
        ((3, 5, 7, 9, 3), "NDHWC", 64),
        ((2, 3, 5, 7, 100), "NDHWC", 256),
        ((2, 8, 8, 8, 67), "NDHWC", 0),
    ]:
        ordinary = bn3dlab.make_inputs(BN, shape=shape, dtype=dtype, layout=layout)
        wild = {name: random_bits(a.shape, a.dtype, n) for n, (name, a) in enumerate(ordinary.items())}
        zero = np.zeros_like(ordinary["scale"])
        config = {"tile": 1000, "threads": 3, "unroll": 2, "pass1_min_c": 1, "pass1_max_c": pass1_max_c}
        config |= {"prefetch": 8, "stream": int(arithmetic == "chain"), "reciprocal": int(arithmetic == "chain")}
        for inputs in (ordinary, wild, {**ordinary, "grads": wild["grads"], "diff_scale": zero, "diff_offset": zero}):
            options = {"layout": layout, "arithmetic": arithmetic}
            native = bn3dlab.bn3d_training_reduce_grad(**inputs, **options)
            if arithmetic == "chain":
                assert_chain_bits(native, inputs, layout)
            yield inputs, options, config, [native]


def norm_problems(operator, dtype, ratio):
    """Rows that are whole steps, that end in each part of one, and that start anywhere in a byte of the mask."""
    config = {"tile": 70, "threads": 3}
    if operator == BACKWARD:
        config |= {"prefetch": 8, "stream": int(dtype != "fp16")}
    for shape in [(150, 64), (3, 544), (9, 3), (11, 301), (5, 31), (4, 56)]:
        ordinary = inputs_for(shape, dtype, ratio, operator)
        first = next(iter(ordinary))
        wild = {name: random_bits(a.shape, a.dtype, n) for n, (name, a) in enumerate(ordinary.items())}
        for inputs in (ordinary, wild, {**ordinary, first: wild[first]}):
            native = getattr(bn3dlab, operator)(**inputs, dropout_ratio=ratio, config=config)
            yield inputs, {"dropout_ratio": ratio}, config, native


def sibling_problems(operator):
    """Long and short planes, and matrices with narrow, odd and very wide rows."""
    config = {"tile": 1000, "threads": 3, "prefetch": 8}
    if operator == "bn3d_training_update":
        config |= {"unroll": 2, "pass1_min_c": 1, "pass1_max_c": 64, "stream": 1}
    for shape, layout in [
        ((3, 2, 3, 21, 23), "NCDHW"),
        ((11, 5, 1, 5, 11), "NCDHW"),
        ((50, 7, 1, 1, 3), "NCDHW"),
        ((3, 5, 7, 99, 3), "NDHWC"),
        ((2, 3, 1, 7, 531), "NDHWC"),
    ]:
        options = {"layout": layout, **SIBLINGS[operator]}
        ordinary = bn3dlab.make_inputs(operator, shape=shape, dtype="bf16", **options)
        for inputs in (ordinary, {**ordinary, "x": random_bits(shape, ordinary["x"].dtype)}):
            yield inputs, options, config, getattr(bn3dlab, operator)(**inputs, **options)


def problems(operator):
    if operator in SIBLINGS:
        return list(sibling_problems(operator))
    if operator == BN:
        return [job for variant in VARIANTS for job in batchnorm_problems(*variant)]
    return [job for variant in NORM_VARIANTS for job in norm_problems(operator, *variant)]


def variant_defines(case, config):
    built_in = {knob.upper(): config[knob] for knob in ("unroll", "stream", "reciprocal") if knob in config}
    return {"BN3DLAB_KNOB_NAMES": ",".join(config), **built_in, **case.defines, "DTYPE": case.dtype}


@each_operator
@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        pytest.param("g++", "-march=haswell", id="avx2", marks=on_x86),
        pytest.param("g++", "-march=x86-64", id="sse2", marks=on_x86),
        pytest.param("g++", "", id="native"),
        pytest.param("clang++", "", id="clang"),
    ],
)
def test_on_this_host(monkeypatch, compiler, flags, operator):
    need(compiler)
    jobs = problems(operator)
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("BN3DLAB_CXXFLAGS", f"{flags} {STRICT}")
    for inputs, options, config, native in jobs:
        results = getattr(bn3dlab, operator)(**inputs, **options, config=config)
        assert bits(results if isinstance(results, tuple) else [results]) == bits(native)


@on_x86
@each_operator
def test_avx512_compiles_also_where_it_cannot_run(operator):
    inputs, options, config, _ = problems(operator)[0]
    case = bn3dlab.operators.find(operator).case(inputs["x"].shape, "bf16", **options)
    defines = [f"-D{name}={value}" for name, value in variant_defines(case, config).items()]
    command = [
        "g++",
        *FLAGS,
        *STRICT.split(),
        "-march=cooperlake",
        "-fsyntax-only",
        f"-I{ROOT / 'kernels'}",
        f"-I{ROOT / 'native'}",
    ]
    subprocess.run([*command, *defines, ROOT / "kernels" / operator / "cpu/kernel.cpp"], check=True)


@on_x86
@each_operator
def test_on_aarch64_under_qemu(operator):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    cross = Compiler(("aarch64-linux-gnu-g++", *FLAGS, *STRICT.split()), "cross", "aarch64")
    kernels = ROOT / "kernels"
    folder, lines, expected = kernels / operator / "cpu", [], []
    subprocess.run(
        [*cross.command, f"-I{ROOT / 'native'}", ROOT / "tests/cross_main.cpp", "-o", "main", "-ldl"], check=True
    )
    for inputs, options, config, native in problems(operator):
        case = bn3dlab.operators.find(operator).case(inputs["x"].shape, inputs["x"].dtype, **options)
        names = {"BN3DLAB_KNOB_NAMES": ",".join(config)}
        variant = build.library(cross, folder / "kernel.cpp", variant_defines(case, config))
        tiler = build.library(cross, ROOT / "native/runtime/tiling_entry.cpp", names, folder)
        problem = [case.item_bytes, case.channel_axis, len(case.shape), *case.shape, *[1] * (8 - len(case.shape))]
        problem.append({"fp32": 0, "fp16": 1, "bf16": 27}[case.dtype])
        parts = [*map(np.array, [problem, [2, 2**20], [*config.values()], case.scalars]), *inputs.values()]
        parts += [np.full_like(result, 7) for result in native]
        name = f"job{len(lines)}"
        Path(name).write_bytes(b"".join(np.int64(part.nbytes).tobytes() + part.tobytes() for part in parts))
        lines.append(f"{variant} {tiler} {name} {len(native)} {name}.out")
        expected.append(b"".join(bits(native)))
    pool = build.library(cross, ROOT / "native/runtime/pool.cpp", {})
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "main", pool]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    assert [n for n, right in enumerate(expected) if Path(f"job{n}.out").read_bytes() != right] == []
