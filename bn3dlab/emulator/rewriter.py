"""Turns the AscendC forms that no macro can express into C++, in preprocessed text, keeping every line."""

import re
from collections.abc import Sequence

_LITERAL = r"""R"(?P<tag>[^\s(]*)\((?s:.*?)\)(?P=tag)"|"(?:\\.|[^"\\\n])*"|'(?:\\.[^'\n]*|[^'\\\n])'"""
_UB = r"(?P<ub>__ubuf__\b)(?:\s+(?P<type>[\w:]+)\s+(?P<array>\w+)\s*(?P<sizes>(?:\[[^\];\n]+\])+)(?=\s*;))?"
_FORMS = re.compile(
    rf"{_LITERAL}|operator\s*<<|(?P<launch><<<)|(?P<function>__simd_vf__\b)|(?P<callee>__simd_callee__\b)|{_UB}"
)
_MARKS = re.compile(rf"{_LITERAL}|>>>(?=\s*\()|[(){{;]")
_NAME = re.compile(r"(?:::)?(?:\w+::)*\w+\s*$")
_DECLARED = re.compile(r"(?<!\w)(?!__attribute__)(\w+)\s*(?:<[^()]*>\s*)?\(")
# The host's compiler is not to see it: the preprocessor leaves a macro in it unexpanded.
_UNROLL = re.compile(r"^#pragma unroll\b.*", re.MULTILINE)
_FOR = re.compile(rf"{_LITERAL}|(?:#pragma unroll[ (]+(?P<turns>\w+)[ )]*\n(?:\s|# \d.*)*)?(?P<loop>\bfor\s*\()")
_SCOPE = re.compile(r'"__VEC_SCOPE__"\s*}; true\)(?=(?:\s|# \d.*)*{)')
_LONGEST_NAME = 400
_BRACES = re.compile(rf"{_LITERAL}|[{{}}]")
_REGISTER_CALL = re.compile(r"inline void (\w+)\([^{;]*?\b(?:RegTensor|MaskReg)\b[^{;]*?::Site site")
_TYPE = re.compile(r"\b(?:class|struct|namespace|using|enum) +(\w+)(?!\w|::)")
_STATIC_MODE = re.compile(r"(?:static\s+constexpr|constexpr\s+static)\s+[\w:]*(?:CastTrait|Config)\s+(\w+)")
DEVICE_MARK = "bn3dlab_device_function"


def _next_mark(text: str, start: int, *wanted: str) -> re.Match[str] | None:
    """The first of `wanted` outside parentheses."""
    depth = 0
    for mark in _MARKS.finditer(text, start):
        if depth == 0 and mark[0] in wanted:
            return mark
        depth += (mark[0] == "(") - (mark[0] == ")")
    return None


def _kernel_name(text: str, end: int) -> re.Match[str] | None:
    """The name before `<<<`, without its template arguments."""
    angles = parentheses = 0
    while end and (angles or text[end - 1].isspace() or text[end - 1] == ">"):
        end -= 1
        parentheses += (text[end] == ")") - (text[end] == "(")
        if not parentheses:
            angles += (text[end] == ">") - (text[end] == "<")
    return _NAME.search(text, max(end - _LONGEST_NAME, 0), end)


def _function_end(text: str, start: int) -> int:
    body = _next_mark(text, start, "{", ";")
    if not body or body[0] == ";":
        return body.end() if body else start
    depth = 0
    for mark in _BRACES.finditer(text, body.start()):
        depth += (mark[0] == "{") - (mark[0] == "}")
        if not depth:
            return mark.end()
    return start


def _loop_marks(text: str, start: int) -> list[tuple[int, int, str]]:
    """Has each loop in the braces after `start` tell the cost model where it ends, and how it is unrolled."""
    edits = []
    for word in _FOR.finditer(text, start, _function_end(text, start)):
        first = word["loop"] and _next_mark(text, word.end(), ";", ")")
        second = first and first[0] == ";" and _next_mark(text, first.end(), ";", ")")
        if not first or not second or not text[first.end() : second.start()].strip():
            continue
        turns = word["turns"] or "1"
        if not turns.isdigit() and not re.search(rf"\b(?:\w*int\w*|auto|size_t)\s+{turns}\b", text):
            turns = "1"  # a macro
        edits += [
            (first.end(), first.end(), " ::bn3dlab::emu::loop_test(bool(("),
            (second.start(), second.start(), f")), {turns})"),
        ]
    return edits


def part_twins(text: str, names: Sequence[str]) -> str:
    """The host and the device may each have a function of one signature. This renames the device's."""
    twins = re.compile(rf"\b(?:{'|'.join(names)})\b")
    pieces, done = [], 0
    for mark in re.finditer(DEVICE_MARK, text):
        if mark.start() >= done:
            end = _function_end(text, mark.end())
            pieces += [text[done : mark.start()], twins.sub(r"\g<0>_on_device", text[mark.end() : end])]
            done = end
    return "".join([*pieces, text[done:]]).replace(DEVICE_MARK, "")


def _declare_register_calls(text: str) -> str:
    """Before C++20 only clang, and so bisheng, finds `LoadAlign<T>(...)` by its arguments' namespace. g++ does once
    any template of that name is in sight."""
    names = set(_REGISTER_CALL.findall(text)) - set(_TYPE.findall(text))
    return "".join(f"template <class> void {name}(struct bn3dlab_never); " for name in sorted(names)) + "\n" + text


def _name_modes_by_address(text: str) -> str:
    """g++ 12 crashes on a template's own `static constexpr CastTrait` as a template argument, unless it is `*&` it."""
    names = "|".join(set(_STATIC_MODE.findall(text)))
    return re.sub(rf"([<,]\s*)({names})(?=\s*>\s*\()", r"\1*&\2", text) if names else text


def rewrite(text: str) -> str:
    """What is malformed is left for the compiler to report, with its line."""
    text = _name_modes_by_address(_declare_register_calls(text))
    edits: list[tuple[int, int, str]] = []
    for form in _FORMS.finditer(text):
        if form["function"]:
            edits.append((*form.span(), ""))
            body = _next_mark(text, form.end(), "{", ";")
            name = _DECLARED.search(text, form.end())
            if body and name and body[0] == "{":
                edits.append((*body.span(), f'{{ ::bn3dlab::emu::VectorScope bn3dlab_function{{"{name[1]}"}};'))
                edits += _loop_marks(text, body.start())
        elif form["array"]:
            array = f'::bn3dlab::emu::ub_array<{form["type"]}{form["sizes"]}>("{form["array"]}")'
            edits.append((*form.span(), f"auto& {form['array']} = {array}" + "\n" * form[0].count("\n")))
        elif form["ub"]:
            edits.append((*form.span(), ""))
        elif form["callee"]:
            edits += [(*form.span(), ""), *_loop_marks(text, form.end())]
        elif form["launch"]:
            name, close = _kernel_name(text, form.start()), _next_mark(text, form.end(), ">>>", ";")
            if name and close and close[0] == ">>>":
                start = name.start()
                edits += [
                    (start, start, " ::bn3dlab::emu::launcher([&](auto&... bn3dlab_arguments) { "),
                    (*form.span(), f'(bn3dlab_arguments...); }}, "{name[0].strip()}", '),
                    (form.end(), form.end(), "::bn3dlab::emu::Grid("),
                    (*close.span(), "))"),
                ]
    for scope in _SCOPE.finditer(text):
        edits += _loop_marks(text, scope.end())
    pieces, done = [], 0
    for start, end, replacement in sorted(set(edits)):
        pieces += [text[done:start], replacement]
        done = end
    return _UNROLL.sub("", "".join([*pieces, text[done:]]))
