"""What breaks on Python 3.10 alone, checked on whichever Python runs the tests."""

import ast
from pathlib import Path

import bn3dlab


def test_no_field_has_a_quoted_name_inside_a_builtin_generic():
    """3.10 leaves the name in `list["Name"]` unresolved, so msgspec cannot read a stored record into that class."""
    quoted = []
    for file in Path(bn3dlab.__file__).parent.rglob("*.py"):
        tree = ast.parse(file.read_text(), feature_version=(3, 10))
        fields = [node for cls in ast.walk(tree) if isinstance(cls, ast.ClassDef) for node in cls.body]
        for field in fields:
            annotation = ast.unparse(field.annotation) if isinstance(field, ast.AnnAssign) else ""
            if (
                annotation.startswith(("list[", "dict[", "tuple["))
                and "'" in annotation
                and "Literal" not in annotation
            ):
                quoted.append(f"{file.name}: {annotation}")
    assert not quoted
