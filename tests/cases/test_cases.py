from pathlib import Path

import pytest
from support import BN, edit

import bn3dlab
from bn3dlab.cases.case_file import locate, read_cases

NORM = "norm_multiply_dropout_backward"
FILE = Path("cases.csv")
TWO = [((8, 64, 16, 56, 56), "bf16", "NCDHW"), ((2, 4, 7, 7, 3), "fp32", "NDHWC")]


def read(content, operator=BN, **defaults):
    FILE.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_cases(bn3dlab.operators.find(operator), FILE, {"dtype": "fp32", **defaults})


@pytest.mark.filterwarnings("ignore:.*is left out")
@pytest.mark.parametrize(
    "content",
    [
        'shape,dtype,layout\n"8,64,16,56,56",bf16,NCDHW\n2x4x7x7x3,fp32,NDHWC',
        "\ufeffShape;DType;LAYOUT\r\n8,64,16,56,56;BF16;ncdhw\r\n;;\r\n\r\n2X4X7X7X3;Float32;ndhwc\r\n",
        "Shape, dtype and so on\n\nshape,dtype,layout\n8,64,16,56,56,bf16\n(2, 4, 7, 7, 3), fp32, NDHWC,,\n",
        "sep=;\r;Layer;Format;Data type;Shape (in layout order)\r;a;;bfloat16;8×64×16×56×56\r;b;NDHWC;;[2 4 7 7 3]",
        "shape\tdtype\tlayout\n8x64x16x56x56\tbf16\tNCDHW\n2x4x7x7x3\tfp32\tNDHWC\n".encode("utf-16"),
        'shape,dtype,layout,note\n8x64x16x56x56,bf16,,"größte\nForm"\n# a,"b\n2x4x7x7x3,,NDHWC\n'.encode("cp1252"),
        "shape,dtype,layout\ntorch.Size([8, 64, 16, 56, 56]),torch.bfloat16\nshape,dtype,layout\n"
        "2x4x7x7x3,fp32,NDHWC\n8x64x16x56x56,bf16,NCDHW\n",
        "# shape,dtype,layout\nlayer,shape,layout,dtype\n#1 stem,8x64x16x56x56,,bf16\n# off,1x1x1x1x1\n"
        "#2,2x4x7x7x3,NDHWC",
        "name,shape,dtype,layout\n# 2 layers, both small\n# 1,8x64x16x56x56,bf16\n2,2x4x7x7x3,fp32,NDHWC\n",
        'name,shape,dtype,layout\n#1,"8,64,16,56,56",bf16\n#2b,2*4*7*7*3,fp32,NDHWC\n',
        "shape,dtype,layout\n8×64×16×56×56,bf16,NCDHW\n2×4×7×7×3,fp32,NDHWC\n".encode("gbk"),
        "shape，dtype，layout\n（８，64，16，56，56），bf16，NCDHW\n2x4x7x7x3，fp32，NDHWC\n",  # noqa: RUF001
        "shape,备注,dtype，layout\n8x64x16x56x56,主干，第一层,bf16,\n2x4x7x7x3,2,fp32，NDHWC\n".encode("gbk"),  # noqa: RUF001
        ",shape,layer,dtype,layout,owner\n0,8x64x16x56x56,1,bf16,,Ann\n1,2x4x7x7x3,2.1,fp32,NDHWC,Bo\n",
    ],
    ids=lambda content: ascii(content[:24]),
)
def test_a_file_as_people_save_it(content):
    assert [(case.shape, case.dtype, case.layout) for case in read(content)] == TWO


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gbk"])
@pytest.mark.parametrize("rows", [1, 2, 30])
@pytest.mark.parametrize("title", ["", "网络形状列表\n"])
def test_the_encoding_is_found_in_a_table_of_numbers(title, rows, encoding):
    text = title + "shape,dtype,note\n" + "".join(f"{n + 1}×2×3×4×5,bf16,a\n" for n in range(rows))
    assert [case.shape for case in read(text.encode(encoding))] == [(n + 1, 2, 3, 4, 5) for n in range(rows)]


def test_nothing_is_dropped_in_silence():
    with pytest.warns(UserWarning, match="starts with # is left out: line 2"):
        assert len(read("name,shape\n#stem,1x1x1x1x1\nhead,2x3x4x5x6\n")) == 1
    with pytest.warns(UserWarning, match="starts with # is left out: line 2"):
        assert len(read("shape\n#1x1x1x1x1\n2x3x4x5x6\n")) == 1
    with pytest.raises(bn3dlab.InputError, match="line 2: Unknown column 'dropout_no'"):
        read("shape,dropout_no\n8x64,0.5\n", NORM)
    with pytest.raises(bn3dlab.InputError, match=r"'dropout'\. Did you mean 'dropout_ratio'"):
        read("shape,dtype,dropout\n64x128,bf16,0.1\n", NORM)


def test_a_row_overrides_the_keywords():
    cases = read("shape;dtype;Dropout ratio\n16,64;;0,25\n16,64;half;\n", NORM, dtype="bf16", dropout_ratio=0.5)
    assert [(case.dtype, case.options["dropout_ratio"]) for case in cases] == [("bf16", 0.25), ("fp16", 0.5)]
    assert [case.shape for case in read("shape\n16,64\n4,16,64\n", NORM)] == [(16, 64), (4, 16, 64)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no header"),
        ("2x3x4x5x6,fp32,NCDHW\n", "has no header"),
        ("shape,dtype\n\n", "no cases"),
        ("title\nshape,dtype\n2x3x4x5x6,fp32\n2x3x4,fp32\n\n2x3x4x5x6,fp64\n", r"(?s)line 4: .*3 axes.*line 6: .*fp64"),
        ("shape,dtpye\n2x3x4x5x6,bf16\n", "Did you mean 'dtype'"),
        ("shape,precision\n2x3x4x5x6,bf16\n", "Unknown column 'precision'.*dtype.*call it note_precision"),
        ("shape,order\n2x3x4x5x6,ndhwc\n", "Unknown column 'order'"),
        ("shape,tiny\n2x3x4x5x6,1e-3\n", "line 2: Unknown column 'tiny'.*epsilon"),
        ("shape,layer_norm_eps\n2x3x4x5x6,1e-3\n", "Unknown column 'layer_norm_eps'"),
        ("shape,mode\n2x3x4x5x6,Folded\n", "Unknown column 'mode'"),
        ("shape,dtype,\n2x3x4x5x6,bf16,0.1\n", "column 3, which has no name"),
        ("shape,dtype,result\n2x3x4x5x6,bf16,fp16\n", "Unknown column 'result'"),
        ("shape,large\n2x3x4x5x6,9x3x4x5x6\n", "Unknown column 'large'"),
        ("shape\n2x3x4x5x6\nshape,dtype\n3x3x4x5x6,bf16\n", "line 2: .* above the header in line 3"),
        ("shape\n128\nshape,dtype\n3x3x4x5x6,bf16\n", "line 2: .* above the header in line 3"),
        ('shape,epsilon\n2x3x4x5x6,"1,000"\n', "line 2: epsilon is '1,000'.* Write 1000 or 1.0000"),
        ("shape;epsilon\n2x3x4x5x6;1.500\n", "Write 1500 or 1.5000"),
        ("stc_inputs,stc_input_dtypes\n", "no header .* ops-test-kit's `input_shapes`"),
        ("shape,dtype\n2x3x4x5x6,bf16\n#REF!,bf16\n", "line 3: .*#REF!"),
        ("shape,note\n16,64\n", "may be 16 or 16,64"),
        ("shape\n2x3x4x5x6²\n", "whole numbers"),
        ("shape,dtype,dtype\n2x3x4x5x6,bf16,fp16\n", "two columns"),
        ("shape,count\n2,3,4,5,6,7\n", "Quote a shape"),
        ("shape,dtype\n,bf16\n", "shape is blank"),
        ('shape,dtype\n"1,024x3x4x5",bf16\n', "thousands"),
        ('shape,note\n2x3x4x5x6,"big\n3x3x4x5x6,small\n', "line 2: A quote is not closed"),
        ('dtype,shape,note\nfp32,2x3x4x5x6,"big\nfp16,3x3x4x5x6,ok\n', "line 2: A quote is not closed"),
        ('name,shape,note\na,2x3x4x5x6,"\nb,3x3x4x5x6,ok"\n', "line 2: A quote is not closed"),
        ("shape,Input Data Types\n2x3x4x5x6,FLOAT16;FLOAT16;FLOAT\n", "Unknown column 'input_data_types'"),
        ("shape,kind\n2x3x4x5x6,at::kHalf\n", "Unknown column 'kind'"),
        ("shape,order\n2x3x4x5x6,channels_last_3d\n", "Unknown column 'order'"),
        ("shape,fmt\n2x3x4x5x6,blocked\n", "Unknown column 'fmt'"),
        ("shape,attrs\n2x3x4x5x6,epsilon=0.01\n", "(?s)Unknown column 'attrs'.*No case was run"),
        ("shape,epsilon\n2x3x4x5x6,tiny\n", "must be a number"),
        ("shape,eps\n2x3x4x5x6,tiny\n", "epsilon must be a number"),
        ("shape,Backend\n2x3x4x5x6,sim\n", "pass --backend"),
        (f"operator,shape\n{NORM},2x3x4x5x6\n", "this run is for"),
        ("PK\x03\x04", "workbook"),
        pytest.param("shape\n" + "2x3x4x5x6\n" * 110_000, "limit", id="large"),
    ],
)
def test_a_fault_is_named_before_any_work(content, message):
    FILE.write_text(content)
    with pytest.raises(bn3dlab.InputError, match=message):
        bn3dlab.tune_cases(BN, FILE)
    assert not Path("tuning_results").exists()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"trials": 0}, "at least 1"), ({"dtype": "fp8"}, "^Unknown dtype"), ({"shape": (1,) * 5}, "not both")],
)
def test_a_bad_keyword_is_not_blamed_on_a_case(keywords, message):
    with pytest.raises(bn3dlab.InputError, match=message):
        bn3dlab.tune_cases(BN, "networks", **keywords)


@pytest.mark.parametrize("function", [bn3dlab.check_cases, bn3dlab.tune_cases])
def test_the_cases_must_be_a_path(function):
    with pytest.raises(bn3dlab.InputError, match="path of a CSV file"):
        function(BN, [(2, 3, 4, 5, 6)])


def test_the_shipped_list_is_found_by_name():
    operator = bn3dlab.operators.find(BN)
    shapes = [case.shape for case in read_cases(operator, locate(operator, "networks"), {})]
    assert len(shapes) == 35
    assert {(8, 512, 2, 7, 7), (1, 64, 28, 44, 44), (8, 432, 16, 7, 7)} < set(shapes)
    with pytest.raises(bn3dlab.InputError, match=rf"no cases file at {Path.cwd()}/nets\..*networks"):
        bn3dlab.tune_cases(BN, "nets")


def test_cases_that_fail_do_not_end_the_run(cpu_kernel):
    refusal = '    if (c.shape[0] == 5) refusal = {"five is too many"};\n'
    edit(cpu_kernel / "tiling.h", "    Tiling t{", f"{refusal}    Tiling t{{")
    edit(cpu_kernel / "tiling.h", "return t;", "t.elements = product(c, c.shape[0] == 3);\nreturn t;")
    FILE.write_text("shape\n5x3x4x5x6\n3x3x4x5x6\n2x3x4x5x6\n")
    summary = bn3dlab.tune_cases(BN, FILE, trials=2, arithmetic="folded")
    refused, wrong, tuned = summary.to_dict()["cases"]
    assert not summary.passed
    assert "five is too many" in refused["error"]
    assert [trial["status"] for trial in wrong["trials"]] == ["wrong"] * 2
    assert (tuned["passed"], tuned["arithmetic"]) == (True, "folded")
    lines = repr(summary).splitlines()
    assert [line.endswith("FAILED") for line in lines[2:5]] == [True, True, False]
    assert f"{tuned['best']['time_us']:.1f}" in lines[4] and "cpu, measured" in lines[4]
    assert lines[5].startswith("1 of 3 cases")
