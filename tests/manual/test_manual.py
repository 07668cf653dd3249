"""Runs the manual's examples as they are written, and follows its links.

Each page starts in an empty folder, and its blocks run in order: `sh` under bash, and `python` as a script. A command
must exit with 0, unless its line ends in `# exit status N`. A `text` block is an illustration. A comment on the line
before a block, which readers do not see, says what else to do with it:

    <!-- not run: REASON -->            only parse it
    <!-- stand-in card -->              run it with the stand-ins for CANN and torch_npu
    <!-- prints: TEXT -->               run it, and look for TEXT in its output
    <!-- output -->                     look for it in the output of the block before; … stands for any text
    <!-- write: PATH -->                save it as that file
    <!-- append: PATH -->               add it to that file
    <!-- insert: PATH after LINE -->    put it into that file
"""

import ast
import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import dropwhile
from pathlib import Path
from urllib.parse import urlsplit

import click
import pytest
from markdown_it import MarkdownIt
from support import ROOT, edit

import bn3dlab
from bn3dlab.cli import main

PATTERNS = ["README.md", "CHANGELOG.md", "docs/*.md", "kernels/*/README.md", "tuning_results/README.md"]
PAGES = [page for pattern in PATTERNS for page in sorted(ROOT.glob(pattern))]
STANDINS = ROOT / "tests/standins"
STANDIN_CARD = {
    "ASCEND_HOME_PATH": str(STANDINS / "cann"),
    "STANDIN_PYTHON": sys.executable,
    "PYTHONPATH": f"{STANDINS}:{ROOT}",
}


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    mark: str  # the comment before it, up to the colon
    argument: str  # the rest of that comment


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def inline_tokens(page):
    return [child for token in tokens(page) for child in token.children or ()]


def blocks(page):
    comment = ""
    for token in tokens(page):
        if token.type == "fence":
            mark, _, argument = comment.partition(": ")
            yield Block(token.info, token.content, mark, argument)
        comment = token.content.strip()[4:-3].strip() if token.type == "html_block" else ""


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings."""
    found = tokens(page)
    headings = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def commands(block):
    return [line for line in block.text.replace("\\\n", "").splitlines() if line.strip()]


def parse_command(line):
    """Checks, without running it, that a command's subcommand, flags, module or make target exist."""
    match [*dropwhile(re.compile(r"[A-Z_]+=").match, shlex.split(line, comments=True))]:
        case ["bn3dlab", name, *arguments]:
            main.commands[name].make_context(name, arguments)
        case ["python", "-m", name, *arguments]:
            module = import_module(name)
            if hasattr(module, "__path__"):  # a package
                module = import_module(f"{name}.__main__")
            if any(argument.startswith("-") for argument in arguments):
                module.main.make_context(name, arguments)
        case ["make", target, *_] if "=" not in target:
            assert re.search(rf"(?m)^{target}\b.*:", (ROOT / "Makefile").read_text()), line


def bash_script(block):
    """Returns a script that runs the block's commands, and stops at the first with another status than it states."""
    lines = []
    for command in commands(block):
        stated = re.search(r"# exit status (\d+)", command)
        lines += [f"echo {shlex.quote('$ ' + command)}", command, "status=$?"]
        lines += [f'[ $status = {stated[1] if stated else 0} ] || {{ echo "exit status $status"; exit 1; }}']
    return "\n".join(lines)


def run(block, **environment):
    """Runs the block in a new process, and returns all that it printed."""
    command = {"sh": ["bash", "-c", bash_script(block)], "python": [sys.executable, "-c", block.text]}[block.language]
    done = subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture
def installed(monkeypatch):
    """A .venv in the current folder, as `make` leaves it, whose bn3dlab is this checkout's."""
    folder = Path(".venv/bin").resolve()
    folder.mkdir(parents=True)
    (folder / "activate").touch()
    for module in ("bn3dlab", "pytest"):
        (folder / module).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {module} "$@"\n')
        (folder / module).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


@each_page([page for page in PAGES if any(blocks(page))])
def test_examples_run(page, installed):
    output = ""
    for block in blocks(page):
        match block.mark:
            case "":
                output = output if block.language == "text" else run(block)
            case "stand-in card":
                output = run(block, **STANDIN_CARD)
            case "prints":
                output = run(block)
                assert block.argument in output
            case "output":
                for part in block.text.split("…"):
                    assert " ".join(part.split()) in " ".join(output.split()), output
            case "write":
                Path(block.argument).write_text(block.text, encoding="utf-8")
            case "append":
                with Path(block.argument).open("a", encoding="utf-8") as file:
                    file.write(block.text)
            case "insert":
                path, line = block.argument.split(" after ")
                edit(Path(path), f"{line}\n", f"{line}\n{block.text}")
            case "not run":
                assert block.argument, "A block that is not run must say why."
                if block.language == "python":
                    ast.parse(block.text)
                else:
                    for command in commands(block):
                        parse_command(command)
            case unknown:
                pytest.fail(f"Unknown mark {unknown!r}.")


@each_page(PAGES)
def test_commands_in_the_text_parse(page):
    for token in inline_tokens(page):
        if token.type == "code_inline" and token.content.startswith(("bn3dlab ", "make ", "python -m ")):
            with suppress(click.MissingParameter):  # a sentence may name a command without its arguments
                parse_command(token.content)


@each_page(PAGES)
def test_links_resolve(page):
    links = [token.attrs.get("href") or token.attrs.get("src") for token in inline_tokens(page)]
    for link in map(urlsplit, filter(None, links)):
        if not link.scheme:
            target = page.parent / link.path if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or anchors(target).count(link.fragment) == 1, link.geturl()


def test_the_readme_lists_every_page():
    linked = {token.attrs.get("href") for token in inline_tokens(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= linked


def test_the_reference_lists_every_command_and_public_name():
    listed = {token.content for token in inline_tokens(ROOT / "docs/reference.md") if token.type == "code_inline"}
    plots = [name for name, value in vars(bn3dlab.plots).items() if callable(value)]
    assert {*main.commands, *bn3dlab.__all__, *bn3dlab.nn.__all__, *plots} <= listed
