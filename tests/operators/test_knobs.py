"""knobs.toml as people edit and save it."""

import pytest
from support import BN, edit

import bn3dlab

SHAPE = (2, 3, 4, 5, 6)


def test_added_knobs_are_built_and_tuned(cpu_kernel):
    with (cpu_kernel / "knobs.toml").open("a") as file:
        file.write('[knobs.gain]\ndefine = "GAIN"\nvalues = [1, 2, 3]\n[knobs.spare]\nvalues = [0, 1, 2]\n')
    edit(cpu_kernel / "knobs.toml", "values = [0, 8, 16, 32, 64]", "values = [0]")
    edit(
        cpu_kernel / "arithmetic.h",
        "k[kScale] = p.scale[c];",
        "static_assert(GAIN < 3); k[kScale] = GAIN * p.scale[c];",
    )
    edit(cpu_kernel / "tiling.h", "ChannelTiling {};", "ChannelTiling { int64_t spare = 0; };")
    edit(
        cpu_kernel / "tiling.h",
        "    return t;",
        't.spare = knobs.spare; if (t.spare == 2) refusal = {"no room"}; return t;',
    )

    sweep = bn3dlab.tune(BN, shape=SHAPE, trials=50)
    outcomes = [(trial.config["gain"], trial.config["spare"], trial.status) for trial in sweep.trials]
    statuses = {1: "ok", 2: "wrong", 3: "build"}
    assert sorted(outcomes) == [(gain, spare, status) for gain, status in statuses.items() for spare in (0, 1)]
    assert all((trial.time_us is not None) == (trial.status == "ok") != bool(trial.reason) for trial in sweep.trials)
    assert sweep.best.config["gain"] == 1
    with pytest.raises(ValueError, match="no room"):
        bn3dlab.check(BN, shape=SHAPE, config={"spare": 2})


def test_files_saved_on_windows_continue_the_same_study(cpu_kernel):
    before = bn3dlab.tune(BN, shape=SHAPE, trials=1)
    for file in cpu_kernel.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert bn3dlab.tune(BN, shape=SHAPE, trials=1) == before


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("[knobs.a]\nvalues = [1, 2", "not valid TOML"),
        ("[knob.a]\nvalues = [1]", "Did you mean 'knobs'"),
        ("[knobs.a]\nvalue = [1]", "Did you mean 'values'"),
        ("[knobs.a]\nvalues = []", "knob a: Expected `array` of length >= 1"),
        ("[knobs.a]\nvalues = [1.5]", "Expected `int`, got `float`"),
        ("[knobs.a]\nvalues = [1]\ndefault = 2", "must be one of"),
        ("[knobs.a]\nvalues = [1, 9]\nrange = [1, 8]", "hold all its values"),
        ('[knobs."a;b"]\nvalues = [1]', "C identifier"),
        ('[knobs.a]\nvalues = [1]\ndefine = "A -o x"', "C identifier"),
        ('[knobs.a]\nvalues = [1]\ndefine = "UNROLL"', "Two knobs define UNROLL"),
    ],
)
def test_mistakes_are_named_with_the_file(cpu_kernel, addition, message):
    with (cpu_kernel / "knobs.toml").open("a") as file:
        file.write(addition)
    with pytest.raises(ValueError, match=f"knobs.toml.*{message}"):
        bn3dlab.tune(BN, shape=SHAPE)


def test_a_space_too_large_to_list_is_searched(kernels):
    with (kernels / BN / "ascend/knobs.toml").open("a") as file:
        file.writelines(f"[knobs.k{n}]\nvalues = {list(range(100))}\n" for n in range(3))
    sweep = bn3dlab.tune(BN, shape=SHAPE, backend="sim", trials=10)  # measured times would steer it anew in each run
    assert sweep.space_size > 10**8 and len({trial.config["k0"] for trial in sweep.trials}) > 5
