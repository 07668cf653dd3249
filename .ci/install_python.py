"""Installs a release of Python from conda-forge: install_python.py VERSION FOLDER."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(version: str, folder: str) -> None:
    packages = await solve(["conda-forge"], [f"python={version}"], virtual_packages=VirtualPackage.detect())
    await install(packages, folder, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
