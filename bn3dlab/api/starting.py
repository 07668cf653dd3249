"""`bn3dlab new`: a small working kernel with its op.py, to start from."""

from pathlib import Path

from bn3dlab import operators
from bn3dlab.core import workspace
from bn3dlab.core.errors import InputError
from bn3dlab.core.templates import render
from bn3dlab.operators.knobs import IDENTIFIER


def new(name: str) -> list[Path]:
    """Writes kernels/NAME/ and returns its files. Outside a workspace, the current folder becomes one."""
    if not (isinstance(name, str) and IDENTIFIER.fullmatch(name)):
        raise InputError(f"The name must be letters, digits and underscores, and start with no digit, not {name!r}.")
    root = workspace.find() or Path.cwd()
    folder = root / "kernels" / name
    if name in operators.names() or workspace.kernel_file(name).exists() or folder.exists():
        raise InputError(f"The name {name} is taken, by {folder if folder.exists() else 'a part of bn3dlab'}.")
    texts = {
        folder / "op.py": render("new/op.py", name=name),
        folder / f"{name}.asc": render("new/kernel.asc", name=name),
    }
    folder.mkdir(parents=True)
    for file, text in texts.items():
        file.write_text(text, encoding="utf-8")
    workspace.mark(root)
    return list(texts)
