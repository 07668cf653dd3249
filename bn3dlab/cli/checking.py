"""The command that judges results."""

import sys
from typing import Any

import click

import bn3dlab
from bn3dlab.cli.options import json_option, kernel_options, only_given, show
from bn3dlab.operators import OPERATORS

_DISTRIBUTIONS = dict.fromkeys(name for operator in OPERATORS.values() for name in operator.numerics.distributions)


@click.command()
@click.argument("operator")
@click.option("--tensors", metavar="PATH", help="A dump: .npz, .safetensors, .pt, or a folder of .npy or .bin files.")
@click.option("--shape", help="The axes in the layout's order, for seeded inputs or .bin files: 8,64,16,56,56.")
@click.option("--dtype", help="fp32, fp16 or bf16. [the dump's, or fp32]")
@click.option("--layout", help="NCDHW or NDHWC. [NCDHW]")
@click.option("--distribution", help=f"Of the seeded inputs: ordinary, {', '.join(_DISTRIBUTIONS)}. [ordinary]")
@kernel_options
@json_option
def check(as_json: bool, **options: Any) -> None:
    """Judge a result of OPERATOR against float64, and say where its error comes from.

    A dump holds the inputs, named as the operator's arguments, and your kernel's outputs. Without those, or with
    --shape alone, our own kernel is judged.
    """
    report = bn3dlab.check(**only_given(options))
    show(as_json, report.to_dict(), report.details())
    sys.exit(0 if report.passed else 1)
