"""The Python names, keywords and flags that commit 35957c9's manual, notebooks and op.py files show."""

import inspect
import pkgutil

import pytest
from support import BN, cli, python

import bn3dlab

NAMES = {
    "bn3dlab": """
        BackendError Bn3dlabError BuildError CheckFailed DefinitionError DeviceFault HazardError InputError Kernel
        NoWinner Project StoreError adopt bench bn3d_training_reduce bn3d_training_reduce_grad bn3d_training_update
        bn3d_training_update_grad calibrate check check_cases compare compare_profile dropout_mask expecting_faults
        explain export load_sweeps make_inputs new norm_multiply_dropout norm_multiply_dropout_backward outcome_of
        replay trace tune tune_cases
    """,
    "bn3dlab.api.dropout": "RATIO defines kept make_mask mask_spec scale",
    "bn3dlab.api.functions": "EPSILON",
    "bn3dlab.core.case": "DTYPES Array Arrays Case",
    "bn3dlab.core.errors": "InputError",
    "bn3dlab.core.tensors": "Tensor load_torch to_torch",
    "bn3dlab.emulator": "CHIPS constants emulate library plausible run warnings",
    "bn3dlab.faults": "catalogue plant",
    "bn3dlab.nn": "BatchNorm3d NormMultiplyDropout capture convert_batchnorm device_for revert_batchnorm",
    "bn3dlab.operators": "Expected Operator Option Spec find",
    "bn3dlab.operators.numerics": """
        SMALLEST_NORMAL Caveats Distribution Mistake Numerics Step epsilon_mistakes extremes large_mean leading_to
        unbiased underflows
    """,
    "bn3dlab.plots": """
        class_tables convergence error_against_conditioning error_map errors explorer fast_path history importance
        joint_cases knob_map losses modelled_against_measured modelled_times roofline show_report step_shares
        throughput tiling time_spent timeline ub_budget winner
    """,
    "bn3dlab.precision.limits": "REPAIRED TIES",
    "bn3dlab.tuning.replaying": "convergence",
    "bn3dlab.workspace": "results_folder",
}
CASE = "shape dtype layout chip seed"
KEYWORDS = {
    "Kernel": """
        name source entry inputs golden launch knobs options outputs rtol atol standard shapes dtypes chips include
        auto_sync peers unwritten zeroed
    """,
    "Project": """
        name folder op_type knobs tiling_struct golden inputs tensor_shapes attributes rtol atol standard
        unwritten zeroed
    """,
    "adopt": "name op_type",
    "bench": "shapes dtypes layouts backend chip trials rounds seed results peers progress",
    "check": f"{CASE} tensors distribution backend config progress tile cores require_outputs",
    "compare": "tolerance storage",
    "explain": f"{CASE} config values timeline try_knobs",
    "export": "operator results out storage full format",
    "load_sweeps": "results storage",
    "make_inputs": "shape dtype layout seed distribution",
    "replay": "trials seed sampler",
    "trace": f"{CASE} config values inputs core_order auto_sync timeline",
    "tune": f"""
        {CASE} backend trials results progress storage devices sampler warm_start timeout build_timeout remeasure
    """,
    "tune_cases": "dtype layout joint",
}
CASE_FLAGS = "--shape --dtype --layout --backend --chip --seed --epsilon --arithmetic --repair"
FLAGS = {
    "adopt": "--name --op-type",
    f"bench {BN}": f"{CASE_FLAGS} --trials --rounds --peers --no-peers --results",
    "calibrate": "--chip --constant --rounds --dry-run --reset --msprof --kernel --shape --dtype --layout --config",
    f"check {BN}": f"""
        {CASE_FLAGS} --tensors --require-outputs --cases --max-elements --config --distribution --tile --cores
    """,
    "compare": "--tolerance --storage",
    "doctor": "--card --results",
    "emulate": """
        -D -I --source --include --output --time-limit --memory-limit --output-limit --chip --no-auto-sync
        --timing-only --timeline --perfetto --no-explain
    """,
    "export": "-o --out --results --storage --full --format",
    "init": "",
    "new": "",
    "replay": "--trials --seed --sampler",
    "run": "-p --parameter --results",
    "studies": "--results --storage",
    f"trace {BN}": f"{CASE_FLAGS} --config --values --timing-only --no-knobs --perfetto --timeline",
    f"tune {BN}": f"""
        {CASE_FLAGS} --cases --joint --knob --trials --results --storage --devices --sampler --no-warm-start --timeout
        --build-timeout --remeasure
    """,
}


@pytest.mark.parametrize("module", NAMES)
def test_a_modules_names(module):
    found = pkgutil.resolve_name(f"{module}:")
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


def test_the_subpackages_need_no_import_of_their_own():
    python("import bn3dlab; bn3dlab.faults.plant, bn3dlab.emulator.emulate, bn3dlab.operators.find, bn3dlab.plots")


@pytest.mark.parametrize("function", KEYWORDS)
def test_a_functions_keywords(function):
    assert set(KEYWORDS[function].split()) <= set(inspect.signature(getattr(bn3dlab, function)).parameters)


@pytest.mark.parametrize("command", FLAGS)
def test_a_commands_flags(command):
    shown = cli(*command.split(), "--help").stdout.replace(",", " ").split()
    assert [flag for flag in [*FLAGS[command].split(), "--json"] if flag not in shown] == []
