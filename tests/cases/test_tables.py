"""Case files of ops-test-kit's, and tables of either kind as the csv module writes them."""

import csv
import io
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bn3dlab
from bn3dlab.cases.case_file import read_cases, read_rows, read_testcases
from bn3dlab.operators import testcases

NORM = "norm_multiply_dropout_backward"
FILE = Path("cases.csv")
KIT = "testcase_name,op_name,input_shapes,input_dtypes"


def kit(*rows, columns="", chip=None):
    """Returns the channels of the cases that are read. Each row is its name and its cells under `columns`."""
    lines = [f'{name},norm,"((8, {8 * n}),)","(\'float32\',)",{cells}' for n, (name, cells) in enumerate(rows, 1)]
    FILE.write_text("\n".join([f"{KIT},{columns}", *lines]))
    return [case.channels for case in read_cases(bn3dlab.operators.find(NORM), FILE, {}, chip)]


@pytest.mark.parametrize("soc", ["910B", "Ascend910B2", "ascend-910b", "\"('Ascend310P', 'Ascend910B')\"", "-950"])
def test_a_row_is_for_its_chip_however_that_is_spelt(soc):
    rows = ("ok", ""), ("other", soc)
    assert kit(*rows, columns="soc_series", chip="ascend910b") == kit(*rows, columns="soc_series") == [8, 16]
    with pytest.warns(UserWarning, match="for another chip is left out: line 3"):
        assert kit(*rows, columns="soc_series", chip="ascend950") == [8]


@pytest.mark.parametrize("name", ["#2 bad", "#bad", "# bad"])
def test_a_hash_switches_off_no_row_of_ops_test_kit(name):
    assert kit(("ok", ""), (name, "")) == [8, 16]


def test_is_enabled_as_pandas_writes_it():
    with pytest.warns(UserWarning, match="disabled.* left out: line 4"):
        assert kit(("a", "1.0"), ("b", ""), ("c", "0.0"), columns="is_enabled") == [8, 16]


def test_the_vendors_other_columns_are_read():
    columns = "network_name,remark,priority,dump_file_prefix,manual_input_binaries,output_shape_unknown_indexes,"
    columns += "ub_tail,shape_check,input_as_list_distribution"
    assert kit(("a", 'UNKNOWN,key 1110,0,,(),"(0,)",TRUE,,()'), columns=columns) == [8]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("attrs", "{'dropout_ratio': 0.5}", "Unknown column 'attrs'. Did you mean 'attributes'"),
        ("dropout_ratio", "0.5", "Unknown column 'dropout_ratio'"),
        ("soc_series", "A2", "soc_series must name chips.*'A2'"),
        ("is_enabled", "0.5", "is_enabled must be"),
        ("manual_xpu_binaries", "\"('y.bin',)\"", "Data from files is not read"),
        ("input_ori_shapes", '"((-1, 3),)"', "input_ori_shapes must hold"),
        ("remark", '"open', "A quote is not closed"),
    ],
)
def test_a_cell_that_cannot_be_used_is_refused_by_name(column, cell, message):
    with pytest.raises(bn3dlab.InputError, match=f"line 2: {message}"):
        kit(("a", cell), ("b", ""), columns=column)


@pytest.mark.parametrize("origin", ["(-1, -1)", "[8, -1]", "(-2,)"])
def test_a_dynamic_original_shape_is_the_tensors(origin):
    cells = {"input_shapes": "((8, 64),)", "input_dtypes": "('float32',)", "input_ori_shapes": f"({origin},)"}
    assert testcases.parse(cells).lead.origin_shape == (8, 64)


LETTERS = {"cp1252": "ß", "gbk": "形状", "utf-8": "ß形，", "utf-8-sig": "ß形，", "utf-16": "ß形，"}  # noqa: RUF001
SHAPES = st.lists(st.integers(1, 999), min_size=2, max_size=3).map(tuple)
DTYPES = st.sampled_from([("fp32", "float32"), ("fp16", "Float16"), ("bf16", "bfloat16")])


def write_table(data, rows):
    """Writes the rows, and a free text beside each, in a drawn dialect and order of columns."""
    encoding = data.draw(st.sampled_from(list(LETTERS)))
    text = st.text("ab ,;\t|\"'\n#" + LETTERS[encoding], max_size=8)
    columns = data.draw(st.permutations([*rows[0], "remark"]))
    stream = io.StringIO()
    writer = csv.writer(
        stream,
        delimiter=data.draw(st.sampled_from(",;\t|")),
        lineterminator=data.draw(st.sampled_from(["\n", "\r\n", "\r"])),
        quoting=data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    )
    blanks = [[], [""] * len(columns)]
    titles = [["Shapes of the network"], ["Shape", "and so on"], ["Saved", "2026-01-02"], [LETTERS[encoding]]]
    writer.writerows(data.draw(st.lists(st.sampled_from(titles + blanks), max_size=3)))
    writer.writerow(map(data.draw(st.sampled_from([str.lower, str.upper, str.title])), columns))
    for row in rows:
        remark = "a" + data.draw(text)  # a leading # would switch the row off
        # Before Python 3.13, the csv module quotes only the line ends that it writes itself.
        remark = remark.replace("\n", writer.dialect.lineterminator)
        writer.writerow({**row, "remark": remark}[column] for column in columns)
        writer.writerows(data.draw(st.lists(st.sampled_from([*blanks, ["# a remark, with a comma"]]), max_size=2)))
    FILE.write_bytes(stream.getvalue().encode(encoding))


@given(st.data(), st.lists(st.tuples(SHAPES, DTYPES, st.sampled_from([0, 0.25])), min_size=1, max_size=4, unique=True))
def test_any_list_reads_back_as_its_cases(data, cases):
    spell = data.draw(st.sampled_from([str, lambda shape: "x".join(map(str, shape)), lambda shape: str(shape)[1:-1]]))
    rows = [
        {"shape": spell(shape), "dtype": dtype, "dropout_ratio": ratio, "weight": n}
        for n, (shape, (_, dtype), ratio) in enumerate(cases, 1)
    ]
    write_table(data, rows)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        read = read_rows(bn3dlab.operators.find(NORM), FILE, {})
    assert [(case.shape, case.dtype, case.options["dropout_ratio"], weights) for case, weights in read] == [
        (shape, dtype, ratio, [str(n)]) for n, (shape, (dtype, _), ratio) in enumerate(cases, 1)
    ]


@given(st.data(), st.lists(st.tuples(st.lists(SHAPES, min_size=1, max_size=3), DTYPES), min_size=1, max_size=4))
def test_any_file_of_ops_test_kit_reads_back_as_its_rows(data, cases):
    rows = [
        testcases.Testcase(f"#{n}", [[testcases.Slot(shape, dtype)] for shape in shapes], None, {"axes": [n, -1]}, ())
        for n, (shapes, (dtype, _)) in enumerate(cases)
    ]
    write_table(data, [testcases.cells_of(row) for row in rows])
    assert read_testcases(FILE) == rows
