"""A project's own op_host code, on small projects in both of the vendor's forms."""

import pickle
import platform
import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bn3dlab import workspace
from bn3dlab.core.errors import BuildError, HostFault, Infeasible, InputError
from bn3dlab.operators import testcases
from bn3dlab.operators.testcases import Slot
from bn3dlab.projects.cases import with_outputs
from bn3dlab.projects.host import Host, op_types
from bn3dlab.projects.opdef import Attribute, bind
from bn3dlab.toolchain.compiler import host_compiler

DEFINITION = """
#include "register/op_def_registry.h"
namespace ops {
struct Mix : OpDef {
    explicit Mix(const char* name) : OpDef(name) {
        Input("x").DataType({ge::DT_FLOAT, ge::DT_BF16}).Format({ge::FORMAT_ND, ge::FORMAT_NCHW});
        Input("bias").ParamType(OPTIONAL).Follow("x");
        Input("parts").ParamType(DYNAMIC).Follow("x");
        Input("axes").DataTypeList({ge::DT_INT32, ge::DT_INT64}).FormatList({ge::FORMAT_ND});
        Output("y").Follow("x").InitValue(0);
        Output("total").DataType({ge::DT_FLOAT, ge::DT_DOUBLE});
        Attr("mode").AttrType(OPTIONAL).String("plain");
        Attr("scale").AttrType(OPTIONAL).Float(1e-6);
        Attr("sizes").AttrType(OPTIONAL).ListInt({3, 4});
        Attr("depth").AttrType(REQUIRED).Int();
        OpAICoreConfig older;
        older.Input("x").DataType({ge::DT_FLOAT, ge::DT_FLOAT16});
        AICore().AddConfig("ascend910b", older);
        OpAICoreConfig newer;
        newer.DynamicFormatFlag(true).ExtendCfgInfo("opFile.value", "mix_apt");
        AICore().AddConfig("ascend950", newer);
    }
};
OP_ADD(Mix);
}
"""
TILING = """
#include "register/op_impl_registry.h"
#include "register/tilingdata_base.h"
#include "tiling/tiling_api.h"
#include "util/math_util.h"
#include "family/helper/op_host/helper.h"
#include "../../op_kernel/mix_key.h"
namespace optiling {
using Count = uint16_t;
BEGIN_TILING_DATA_DEF(Inner)
TILING_DATA_FIELD_DEF(Count, parts);
END_TILING_DATA_DEF;
BEGIN_TILING_DATA_DEF(MixData)
TILING_DATA_FIELD_DEF(uint8_t, hasBias);
TILING_DATA_FIELD_DEF(int64_t, share);
TILING_DATA_FIELD_DEF_ARR(int16_t, 3, seen);
TILING_DATA_FIELD_DEF(float, scale);
TILING_DATA_FIELD_DEF_STRUCT(Inner, inner);
TILING_DATA_FIELD_DEF(uint32_t, ub);
END_TILING_DATA_DEF;
BEGIN_TILING_DATA_DEF(RowData)
TILING_DATA_FIELD_DEF(uint8_t, first);
TILING_DATA_FIELD_DEF_STRUCT(SoftMaxTiling, rows);
END_TILING_DATA_DEF;
REGISTER_TILING_DATA_CLASS(Mix, MixData)
REGISTER_TILING_DATA_CLASS(Mix_27, RowData)
struct Chip { uint64_t ub; };
int64_t Nowhere(int64_t);

static ge::graphStatus Parse(gert::TilingParseContext* context) {
    platform_ascendc::PlatformAscendC chip(context->GetPlatformInfo());
    chip.GetCoreMemSize(platform_ascendc::CoreMemType::UB, context->GetCompiledInfo<Chip>()->ub);
    return ge::GRAPH_SUCCESS;
}

static ge::graphStatus Tile(gert::TilingContext* context) {
    const std::string mode = context->GetAttrs()->GetStr(0);
    int64_t depth = *context->GetAttrs()->GetInt(3);
    int64_t count = context->GetInputShape(0)->GetStorageShape().GetShapeSize();
    OP_CHECK_IF(mode == "refuse", OP_LOGE(context, "%ld \\"elements\\" are too many", count), return ge::GRAPH_FAILED);
    if (mode == "divide") count /= depth;
    if (mode == "null") count = context->GetOptionalInputShape(1)->GetStorageShape().GetDim(0);
    while (mode.size() == 4 && mode[0] == 's') ++count;
    if (mode == "nowhere") count = Nowhere(count);
    if (mode == "exit") exit(3);
    printf("noise that is no answer\\n");
    const int64_t cores = platform_ascendc::PlatformAscendC(context->GetPlatformInfo()).GetCoreNumAiv();
    MixData data;
    data.set_hasBias(context->GetOptionalInputDesc(1) != nullptr);
    data.set_share(Ops::Base::CeilDiv(Twice(count), cores));
    int16_t seen[] = {int16_t(context->GetRequiredInputTensor(3)->GetData<int32_t>()[1]),
                      int16_t(context->GetAttrs()->GetListInt(2)->GetData()[1]),
                      int16_t(context->GetInputShape(1)->GetStorageShape().GetDim(0))};
    data.set_seen(seen);
    data.set_scale(*context->GetAttrs()->GetFloat(1));
    data.inner.set_parts(context->GetIrInputInstanceInfo(2)->GetInstanceNum());
    data.set_ub(context->GetCompileInfo<Chip>()->ub);
    SoftMaxTiling rows;
    if (mode == "softmax") AscendC::SoftMaxTilingFunc(ge::Shape({2, 8}), 4, 0, rows);
    data.SaveToBuffer(context->GetRawTilingData()->GetData(), context->GetRawTilingData()->GetCapacity());
    context->GetRawTilingData()->SetDataSize(data.GetDataSize());
    context->SetBlockDim(cores);
    context->GetWorkspaceSizes(1)[0] = 96;
    ASCENDC_TPL_SEL_PARAM(context, context->GetInputDesc(0)->GetDataType(), uint64_t(depth), data.get_hasBias());
    return ge::GRAPH_SUCCESS;
}
IMPL_OP_OPTILING(Mix).Tiling(Tile).TilingParse<Chip>(Parse).TilingInputsDataDependency({3});
}
"""
KEYS = """
#pragma once
#include "ascendc/host_api/tiling/template_argument.h"
#define DEEPEST 9
ASCENDC_TPL_ARGS_DECL(Mix, ASCENDC_TPL_DATATYPE_DECL(T, C_DT_FLOAT, C_DT_BF16),
    ASCENDC_TPL_UINT_DECL(DEPTH, ASCENDC_TPL_4_BW, ASCENDC_TPL_UI_MIX, 1, 2, 4, DEEPEST),
    ASCENDC_TPL_BOOL_DECL(BIAS, 0, 1));
ASCENDC_TPL_SEL(
    ASCENDC_TPL_ARGS_SEL(ASCENDC_TPL_DATATYPE_SEL(T, C_DT_FLOAT, C_DT_BF16),
        ASCENDC_TPL_UINT_SEL(DEPTH, ASCENDC_TPL_UI_RANGE, 1, 2, 3), ASCENDC_TPL_BOOL_SEL(BIAS, 0, 1)),
    ASCENDC_TPL_ARGS_SEL(ASCENDC_TPL_DATATYPE_SEL(T, C_DT_FLOAT, C_DT_BF16), ASCENDC_TPL_TILING_STRUCT_SEL(Deep),
        ASCENDC_TPL_UINT_SEL(DEPTH, ASCENDC_TPL_UI_LIST, DEEPEST), ASCENDC_TPL_BOOL_SEL(BIAS, 1)));
"""
INFER = """
#include "op_host/infershape_broadcast_util.h"
static ge::graphStatus Infer(gert::InferShapeContext* context) { return Ops::Base::InferShape4Broadcast(context); }
IMPL_OP_INFERSHAPE(Mix).InferShape(Infer);
"""
OLDER = """
#include "register/op_def_registry.h"
#include "tiling/platform/platform_ascendc.h"
struct NAMEData { uint64_t ub, number; };
static ge::graphStatus Tile(gert::TilingContext* context) {
    auto* data = context->GetTilingData<NAMEData>();
    platform_ascendc::PlatformAscendC chip(context->GetPlatformInfo());
    chip.GetCoreMemSize(platform_ascendc::CoreMemType::UB, data->ub);
    data->number = NUMBER;
    return context->SetBlockDim(8);
}
namespace ops {
struct NAME : OpDef {
    explicit NAME(const char* name) : OpDef(name) {
        Input("x").DataType({ge::DT_FLOAT16});
        AICore().SetTiling(Tile).AddConfig("ascend910b");
    }
};
OP_ADD(NAME);
// OP_ADD(Retired);
}
"""
FILES = {
    "common/inc/unused.h": "",
    "family/mix/op_host/mix_def.cpp": DEFINITION,
    "family/mix/op_host/mix_infershape.cpp": INFER,
    "family/mix/op_host/arch35/mix_tiling.cpp": TILING,
    "family/mix/op_host/arch22/mix_tiling.cpp": "IMPL_OP_OPTILING(Mix).Tiling(Absent);\n#include <gone.h>\nLost x;",
    "family/mix/op_host/op_api/mix_tiling.cpp": "#error not for the host build",
    "family/mix/op_kernel/mix_key.h": KEYS,
    "family/helper/op_host/helper.h": "namespace optiling { long Twice(long count); }",
    "family/helper/op_host/helper.cpp": "namespace optiling { long Twice(long count) { return 2 * count; } }",
}
X, AXES = Slot((5, 7), "fp32"), Slot((2,), "int32")
ONE_INPUT = testcases.Testcase("", [[Slot((8,), "fp16")]], [], {}, ())
LAYOUT = struct.Struct("<B7xq3h2xf4xH6xI4x")  # worked out by hand from CANN's rule


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def call(x=X, bias=(), parts=(X,), **attributes):
    return testcases.Testcase("", [[x], bias, parts, [AXES]], [[x], []], {"depth": 2, **attributes}, ())


def tile(host, row, cores, ub_bytes):
    return host.tile(bind(host.definition(), row), {"axes": np.array([1, -3], np.int32)}, cores, ub_bytes)


def line_of(text):
    return f"mix_tiling.cpp:{TILING[: TILING.index(text)].count(chr(10)) + 1}"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write(tmp_path_factory.mktemp("a 仓库"), FILES)


@pytest.fixture(scope="module")
def mix(repository):
    return Host(repository / "family/mix", "ascend950")


def test_the_definition_is_expanded_column_by_column_for_the_chip(mix):
    definition = mix.definition()
    x, bias, parts, axes = definition.inputs
    assert (definition.op_type, definition.op_file, definition.socs) == ("Mix", "mix_apt", ("ascend910b", "ascend950"))
    assert x.dtypes == parts.dtypes == ("fp32", "fp32", "bf16", "bf16")
    assert bias.formats == ("ND", "ND", "NCHW", "NCHW")
    assert axes.dtypes == ("int32", "int64") * 2
    assert [one.kind for one in definition.inputs] == ["required", "optional", "dynamic", "required"]
    assert [one.by_value for one in definition.inputs] == [False, False, False, True]
    assert [one.initial for one in definition.outputs] == [0, None]
    assert definition.attributes[1:] == (
        Attribute("scale", "float", False, 1e-6),
        Attribute("sizes", "list_int", False, [3, 4]),
        Attribute("depth", "int", True, None),
    )
    older = Host(mix.folder, "ascend910b").definition()
    assert (older.op_file, older.outputs[0].dtypes) == (None, ("fp32", "fp32", "fp16", "fp16"))


@given(st.lists(st.integers(1, 999), max_size=4), st.integers(1, 64), st.booleans(), st.integers(1, 3))
def test_tiling_sees_the_call_and_the_platform(mix, shape, cores, has_bias, parts):
    bias, listed = [Slot((11,), "fp32")] * has_bias, [Slot((13,), "fp32")] * parts
    tiling = tile(mix, call(Slot(tuple(shape), "fp32"), bias, listed, scale=0.5), cores, 4096)
    share = -(-2 * int(np.prod(shape)) // cores)
    # An absent input has no index, so the second tensor is then the list's first.
    assert tiling.data == LAYOUT.pack(has_bias, share, -3, 4, 11 if has_bias else 13, 0.5, parts, 4096)
    assert (tiling.blocks, tiling.workspaces, tiling.struct, tiling.estimates) == (cores, (96,), "MixData", ())


def test_the_kernels_structs_read_the_hosts_bytes(mix, tmp_path):
    data = tile(mix, call(sizes=[0, 21]), 7, 512).data
    program = f"""{mix.tiling_structs()}
    #include <cstddef>
    #include <cstdio>
    int main() {{
        const unsigned char bytes[] = {{{", ".join(map(str, data))}}};
        MixData d;
        static_assert(sizeof(d) == sizeof(bytes) && offsetof(RowData, rows) == 8 && sizeof(RowData) == 72);
        memcpy(&d, bytes, sizeof(d));
        printf("%d %d %g %d %d", int(d.share), d.seen[1], d.scale, d.inner.parts, d.ub);
    }}"""
    include = workspace.NATIVE / "emulator/include"
    command = [*host_compiler().command, f"-I{include}", "-x", "c++", "-", "-o", tmp_path / "read"]
    subprocess.run(command, input=program, text=True, check=True)
    assert subprocess.check_output([tmp_path / "read"], text=True) == "10 21 1e-06 1 512"


def test_a_key_packs_the_template_arguments(mix):
    deep = tile(mix, call(bias=[X], depth=9), 1, 512)
    assert (deep.key, deep.template_arguments, deep.struct) == (3 << 8 | 1 << 12, ("float", "9", "1"), "Deep")
    plain = tile(mix, call(replace(X, dtype="bf16")), 1, 512)
    assert (plain.key, plain.template_arguments, plain.struct) == (27, ("bfloat16_t", "2", "0"), "RowData")


def test_a_library_tiling_that_is_not_the_vendors_is_named(mix):
    assert tile(mix, call(mode="softmax"), 1, 512).estimates == ("SoftMaxTilingFunc",)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (call(mode="refuse"), Infeasible, rf'35 "elements" are too many \(.*{line_of("too many")}\)'),
        (call(depth=5), Infeasible, "5 is not a declared value of the template argument DEPTH"),
        (call(depth=9), Infeasible, "No ASCENDC_TPL_ARGS_SEL .* DEPTH=9, BIAS=0"),
        (call(replace(X, dtype="fp16")), Infeasible, "gives T a value that .*mix_key.h does not declare"),
        (call(mode="null"), HostFault, f"crashed on a bad address at .*{line_of('GetOptionalInputShape')}"),
        (call(mode="spin"), HostFault, "did not end in 1 s"),
        (call(mode="exit"), HostFault, "ended its process, with status 3"),
        (call(mode="nowhere"), BuildError, rf"{line_of('= Nowhere')} .* optiling::Nowhere\(long\)"),
        (call(depth=None), InputError, "attribute depth is required"),
        (call(depth=2.5), InputError, "depth is of type int"),
        (call(bias=[X, X]), InputError, "gives bias a list of tensors, and it takes one"),
        (call(replace(X, dtype="fp33")), InputError, "dtype 'fp33'"),
        (call(replace(X, format="NWHC")), InputError, "format 'NWHC'"),
    ],
)
def test_a_refusal_or_a_fault_is_a_sentence(mix, monkeypatch, wrong, error, message):
    monkeypatch.setattr("bn3dlab.projects.host.program.SECONDS", 1 if "1 s" in message else 10)
    with pytest.raises(error, match=message):
        tile(mix, wrong, 4, 512)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm's division does not trap")
def test_a_division_by_zero_names_its_line(mix):
    with pytest.raises(HostFault, match=f"divided an integer by zero at .*{line_of('/= depth')}"):
        tile(mix, call(mode="divide", depth=0), 4, 512)


def test_infer_takes_unset_dtypes_from_the_definition(mix):
    inputs = call(Slot((5, 1), "bf16", "NCHW"), parts=[Slot((3, 1, 7), "bf16")])
    assert with_outputs(mix, replace(inputs, outputs=None), required=True).outputs == [
        [Slot((3, 5, 7), "bf16")],
        [Slot((5, 1), "float64")],  # which the infershape leaves out
    ]
    with pytest.raises(InputError, match="do not broadcast"):
        with_outputs(mix, call(parts=[Slot((4,), "fp32")]), required=True)


def test_a_list_of_outputs_with_no_shapes_is_as_long_as_the_list_of_inputs(tmp_path):
    lists = """.ParamType(DYNAMIC);
        Output("y").ParamType(DYNAMIC).Follow("x");
        SetInferShape([](gert::InferShapeContext* context) {
            for (size_t at = 0; at < context->GetComputeNodeOutputNum(); ++at)
                *context->GetOutputShape(at) = *context->GetInputShape(at);
            return ge::GRAPH_SUCCESS;
        });"""
    text = OLDER.replace("NAME", "Each").replace("NUMBER", "1").replace("FLOAT16});", "FLOAT16})" + lists)
    host = Host(write(tmp_path, {"op_host/each.cpp": text}), "ascend910b")
    inputs = [[Slot((8,), "fp16"), Slot((2, 3), "fp16")]]
    assert with_outputs(host, replace(ONE_INPUT, inputs=inputs, outputs=None), required=True).outputs == inputs


def test_a_failed_build_names_all_that_is_missing(mix):
    with pytest.raises(BuildError, match=r"arch22/mix_tiling.cpp.*\n.*not found: gone.h\.\n.*declared: Absent; Lost\."):
        tile(Host(mix.folder, "ascend910b"), call(), 4, 512)


def test_sources_have_the_neighbours_file_and_the_project_is_untouched(mix, repository):
    read = {path.relative_to(repository).as_posix() for path in pickle.loads(pickle.dumps(mix)).sources()}
    assert read == {name for name in FILES if not any(part in name for part in ("unused", "arch22", "op_api"))}
    assert {path.relative_to(repository).as_posix() for path in repository.rglob("*") if path.is_file()} == set(FILES)


def test_the_older_form_with_two_operators_and_an_edit(tmp_path):
    texts = {name: OLDER.replace("NAME", name) for name in ("First", "Second")}
    write(tmp_path, {"op_host/first.cpp": "#error only Second is built\n" + texts["First"]})
    assert op_types(write(tmp_path, {"op_host/second.cpp": texts["Second"]})) == ["First", "Second"]
    with pytest.raises(InputError, match=r"several operators\. Name one of: First, Second"):
        Host(tmp_path, "ascend910b").definition()
    host = Host(tmp_path, "ascend910b", "Second")
    with pytest.raises(BuildError, match="Names not declared: NUMBER"):
        tile(host, ONE_INPUT, 4, 1024)
    for number in (1, 2):  # saved with a byte-order mark and CRLF
        text = "\ufeff" + texts["Second"].replace("NUMBER", str(number)).replace("\n", "\r\n")
        (tmp_path / "op_host/second.cpp").write_bytes(text.encode())
        tiling = tile(host, ONE_INPUT, 4, 1024)
        assert (tiling.data, tiling.template_arguments) == (struct.pack("<QQ", 1024 - 256, number), ())


def test_a_constant_member_with_no_definition_links_as_in_the_vendors_build(tmp_path):
    text = OLDER.replace("ub, number;", "ub, number; static const int kMost = 5;").replace("NAME", "Capped")
    write(tmp_path, {"op_host/capped.cpp": text.replace("NUMBER", "std::min(7, CappedData::kMost)")})
    tiling = tile(Host(tmp_path, "ascend910b"), ONE_INPUT, 4, 1024)
    assert tiling.data[8] == 5
