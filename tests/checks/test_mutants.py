"""The mutants of the benchmark still fit their operators, and its runner tells whether one is sound."""

from click.testing import CliRunner

import bn3dlab
from benchmarks.mutants import catalogue
from benchmarks.mutants.__main__ import main


def test_every_mutant_can_be_planted():
    known = catalogue.read()
    for mutant in known.mutants.values():
        with catalogue.workspace(mutant) as folder:
            assert mutant.new in (folder / "kernels" / mutant.operator / mutant.file).read_text()
        assert mutant.operator in known.ordinary


def test_an_index_that_follows_from_a_nan_is_judged():
    done = CliRunner().invoke(main, ["--witnesses", "argmax-nan_is_passed_over"])
    assert done.exit_code == 0 and done.output.split() == ["argmax-nan_is_passed_over", "sound"]


def test_the_rounding_of_a_constant_rows_mean_is_no_fault(monkeypatch):
    case = {"shape": (2, 2956), "dtype": "fp32", "chip": "ascend910b", "distribution": "constant_row"}
    with catalogue.workspace(None) as folder:
        monkeypatch.setenv("BN3DLAB_WORKSPACE", str(folder))
        assert bn3dlab.check("layer_norm", **case).passed
