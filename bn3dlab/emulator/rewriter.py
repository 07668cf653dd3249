"""Turns the AscendC forms that no macro can express into C++, in preprocessed text, keeping every line.

All patterns look at `code`: the text with its literals, comments and line markers masked. Edits go into the text.
"""

import ctypes
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

DEVICE_MARK = "bn3dlab_device_function"
_Edit = tuple[int, int, str]  # a span, and what replaces it

_NOT_CODE = re.compile(
    r"""R"(?P<tag>[^\s(]*)\((?s:.*?)\)(?P=tag)"|"(?:\\.|[^"\\\n])*"|'(?:\\.[^'\n]*|[^'\\\n])'"""
    r"|//.*|/\*(?s:.*?)\*/|^# \d.*",
    re.MULTILINE,
)
_QUALIFIER = re.compile(r"__(?<!\w__)(?:simd_vf|simd_callee|ubuf)__\b")
_THREAD_MARK = re.compile(r"__(?<!\w__)(?:simt_vf|simt_callee|launch_bounds)__\b")
_BOUND = re.compile(r"__launch_bounds__\s*\(")
_VECTOR_TYPE = re.compile(r"typedef ([\w ]+?) (\w+) __attribute__\(\(ext_vector_type\(4\)\)\)")
_BRANCH_MARKS = re.compile(r"::|[][(){}?:;]")
_ARRAY = re.compile(r"[\w:\s]*[\w:]\s+(?P<name>\w+)(?:\s*\[(?:[^][;]|\[[^][;]*\])+\])+(?=\s*;)")
_MARKS = re.compile(r">>>(?=\s*\()|[(){;]")
_KERNEL = re.compile(r"(?:::\s*)?(?:\b(?!(?:do|else|return)\b)\w+\s*::\s*)*\b\w+$")
_LONGEST_NAME = 2000  # with the comments and line markers in it
_DECLARED = re.compile(r"\b(?!__attribute__)(\w+)\s*(?:<[^()]*>\s*)?\(")
_INTEGER_TYPE = re.compile(r"(?:int\w*|\bauto|\bsize_t)$")
_UNROLL = re.compile(r"#pragma unroll\b.*")
_FOR = re.compile(r"(?:#pragma unroll[ (]+(?P<turns>\w+)[ )]*\n\s*)?\bfor\s*\(")
_SCOPE = re.compile(
    r'bn3dlab_scope\s*{\s*"+\s*}\s*;\s*bn3dlab_scope\.runs\s*\)(?=\s*{)'
)  # what __VEC_SCOPE__ expands to
_BRACES = re.compile(r"[{}]")
_REGISTER_CALL = re.compile(r"inline void (\w+)\([^{;]*?\b(?:RegTensor|MaskReg)\b[^{;]*?::Site site")
_TENSOR_CALL = re.compile(r"inline \w+ (\w+)\([^{;)]*?\b(?:Local|Global)Tensor\b")
_UNQUALIFIED = re.compile(r"([A-Z](?<![\w:.>].)\w*)\s*<(?=[^;{}]*?>\s*\()")
_TYPE = re.compile(r"\b(?:class|struct|namespace|using|enum)\s+(\w+)(?!\w|::)")
_C_FUNCTION = re.compile(r'(extern\s*""")[\w\s()]*?\bvoid\s+(\w+)\s*\(')
_STATIC_MODE = re.compile(r"(?:static\s+constexpr|constexpr\s+static)\s[\w:\s]*?(?:CastTrait|Config)\s+(\w+)")


def masked(text: str) -> str:
    """Returns the text at its own length, with quotes all over a literal and spaces over a comment or a line marker."""

    def mask(found: re.Match[str]) -> str:
        filler = " " if found[0][0] in "/#" else '"'
        return "\n".join(filler * len(line) for line in found[0].split("\n"))

    return _NOT_CODE.sub(mask, text)


def edited(text: str, edits: Iterable[_Edit]) -> str:
    pieces = []
    done = 0
    for start, end, replacement in sorted(set(edits)):
        pieces += [text[done:start], replacement]
        done = end
    return "".join([*pieces, text[done:]])


def _insert(at: int, text: str) -> _Edit:
    return at, at, text


def next_mark(code: str, start: int, *wanted: str) -> re.Match[str] | None:
    """Returns the first of `wanted` outside parentheses."""
    depth = 0
    for mark in _MARKS.finditer(code, start):
        if depth == 0 and mark[0] in wanted:
            return mark
        depth += (mark[0] == "(") - (mark[0] == ")")
    return None


def function_end(code: str, start: int) -> int:
    body = next_mark(code, start, "{", ";")
    if not body or body[0] == ";":
        return body.end() if body else start
    depth = 0
    for mark in _BRACES.finditer(code, body.start()):
        depth += 1 if mark[0] == "{" else -1
        if not depth:
            return mark.end()
    return start


def _kernel_name(code: str, end: int) -> re.Match[str] | None:
    """Returns the name before `<<<`, without its template arguments."""
    angles = parentheses = 0
    while end and (angles or code[end - 1].isspace() or code[end - 1] == ">"):
        end -= 1
        parentheses += (code[end] == ")") - (code[end] == "(")
        if not parentheses:
            angles += (code[end] == ">") - (code[end] == "<")
    return _KERNEL.search(code, max(end - _LONGEST_NAME, 0), end)


def _launches(code: str) -> Iterator[_Edit]:
    """Turns `kernel<<<grid>>>(arguments)` into a call of the runtime's launcher."""
    for opening in re.finditer("<<<", code):
        name = _kernel_name(code, opening.start())
        closing = next_mark(code, opening.end(), ">>>", ";")
        if name and name[0].split(":")[-1].strip() != "operator" and closing and closing[0] == ">>>":
            yield _insert(name.start(), " ::bn3dlab::emu::launcher([&](auto&... bn3dlab_arguments) { ")
            yield *opening.span(), f'(bn3dlab_arguments...); }}, "{"".join(name[0].split())}", ::bn3dlab::emu::Grid('
            yield *closing.span(), "))"


def _is_integer(code: str, name: str) -> bool:
    """Tells whether an integer is declared under this name."""
    starts = (use.start() for use in re.finditer(rf"{name}\b(?<=\s{name})", code))
    return any(_INTEGER_TYPE.search(code[max(at - _LONGEST_NAME, 0) : at].rstrip()[-80:]) for at in starts)


def _loops(code: str, start: int) -> Iterator[_Edit]:
    """Has each loop in the braces after `start` tell the cost model where it ends, and how it is unrolled."""
    for loop in _FOR.finditer(code, start, function_end(code, start)):
        first = next_mark(code, loop.end(), ";", ")")
        second = first and first[0] == ";" and next_mark(code, first.end(), ";", ")")
        if not first or not second or not code[first.end() : second.start()].strip():
            continue
        turns = loop["turns"] or "1"
        if not turns.isdigit() and not _is_integer(code, turns):
            turns = "1"  # a macro
        yield _insert(first.end(), " ::bn3dlab::emu::loop_test(bool((")
        yield _insert(second.start(), f")), {turns})")


def _qualified(code: str, qualifier: re.Match[str]) -> Iterator[_Edit]:
    """Drops a qualifier. An array in UB gets its place there, and a vector function tells the runtime of itself."""
    if qualifier[0] == "__ubuf__" and (array := _ARRAY.match(code, qualifier.end())):
        yield *qualifier.span(), f"auto& {array['name']} = ::bn3dlab::emu::ub_array<"
        yield *array.span("name"), ""
        yield _insert(array.end(), f'>("{array["name"]}")')
        return
    yield *qualifier.span(), ""
    if qualifier[0] != "__ubuf__":
        yield from _loops(code, qualifier.end())
    if qualifier[0] == "__simd_vf__":
        body = next_mark(code, qualifier.end(), "{", ";")
        name = _DECLARED.search(code, qualifier.end())
        if body and name and body[0] == "{":
            scope = f'::bn3dlab::emu::VectorScope bn3dlab_function{{"{name[1]}"}};'
            yield *body.span(), f"{{ {scope} if (!bn3dlab_function.runs) return;"


def _thread_functions(code: str) -> Iterator[_Edit]:
    """Drops the SIMT qualifiers, and has each SIMT function tell the runtime its name and its launch bound."""
    declared: dict[str, str] = {}
    for mark in _THREAD_MARK.finditer(code):
        if (bound := _BOUND.match(code, mark.start())) and (closing := next_mark(code, bound.end(), ")")):
            yield mark.start(), closing.end(), "\n" * code.count("\n", mark.start(), closing.end())
            continue
        yield *mark.span(), ""
        if mark[0] != "__simt_vf__" or not (body := next_mark(code, mark.end(), "{", ";")):
            continue
        start, threads = mark.end(), ""
        bound = _BOUND.search(code, max(code.rfind(end, 0, start) for end in ";{}") + 1, body.start())
        if bound and (closing := next_mark(code, bound.end(), ")")):
            threads = " ".join(code[bound.end() : closing.start()].split())
            start = max(start, closing.end())
        if not (name := _DECLARED.search(code, start, body.start())):
            continue
        if body[0] == ";" and threads:
            declared[name[1]] = threads if threads.isdigit() else "2048"  # its names may mean nothing in the definition
        elif body[0] == "{":
            call = f'{{"{name[1]}", ::bn3dlab::emu::here()}}'
            yield _insert(
                body.end(), f" ::bn3dlab::emu::enter_thread({threads or declared.get(name[1], 1024)}, {call});"
            )


def _modes_by_address(code: str) -> Iterator[_Edit]:
    """Puts `*&` before a template's own `static constexpr CastTrait` as a template argument, or g++ 12 crashes."""
    if names := "|".join(set(_STATIC_MODE.findall(code))):
        uses = re.finditer(rf"[<,]\s*((?:\w+<[\w\s,]*>::)?(?:{names}))(?=\s*>\s*\()", code)
        yield from (_insert(use.start(1), "*&") for use in uses)


def _api_calls(text: str, code: str) -> str:
    """Returns a template declaration for each register call, and each call on tensors that needs one, on one line.

    Before C++20 only clang, and so bisheng, finds `LoadAlign<T>(...)` by its arguments' namespace. g++ does once any
    template of that name is in sight.
    """
    names, on_tensors = set(_REGISTER_CALL.findall(code)), set(_TENSOR_CALL.findall(code))
    # A kernel may have a `Sum` or an `Add` of its own, so these are declared only if it calls them in this way.
    for use in _UNQUALIFIED.finditer(code):
        if use[1] in on_tensors and use[1] not in names:
            marker = text.rfind("\n# ", 0, use.start()) + 1
            if "/include/emulator/" not in text[marker : text.find("\n", marker)]:
                names.add(use[1])
    names -= set(_TYPE.findall(code))
    return "".join(f"template <class> void {name}(struct bn3dlab_never); " for name in sorted(names))


def rename_device_functions(text: str, names: Sequence[str]) -> str:
    """Renames these names within the functions that have DEVICE_MARK, since the host may define the same ones."""
    code = masked(text)
    twins = re.compile(rf"\b(?:{'|'.join(names)})\b")
    edits: list[_Edit] = []
    for mark in re.finditer(DEVICE_MARK, code):
        uses = twins.finditer(code, mark.end(), function_end(code, mark.end()))
        edits += [_insert(use.end(), "_on_device") for use in uses]
    return edited(text, edits)


def _colon(code: str, start: int) -> int | None:
    """Returns the end of the `:` that belongs to the `?` before `start`."""
    depth = 0
    for mark in _BRANCH_MARKS.finditer(code, start):
        if mark[0] == ":" and not depth:
            return mark.end()
        depth += (mark[0] in "([{?") - (mark[0] in ")]}:")
    return None


def widen_choices(text: str, places: Collection[tuple[str, int]]) -> str:
    """Puts `+` before both branches of each `?:` on these lines, by file, which makes a 16-bit float a float.

    Our `half` is a class that converts to and from float, so the compiler cannot choose between it and a number.
    """
    code = masked(text)
    edits: list[_Edit] = []
    file, number, start = "", 0, 0
    for line in text.split("\n"):
        if marker := re.match(r'# (\d+) "(.*)"', line):
            file, number = marker[2], int(marker[1]) - 1
        elif (file, number) in places:
            for after in (at + 1 for at in range(start, start + len(line)) if code[at] == "?"):
                if colon := _colon(code, after):
                    edits += [_insert(after, " + "), _insert(colon, " + ")]
        number, start = number + 1, start + len(line) + 1
    return edited(text, edits)


def _library_names(text: str, code: str) -> Iterator[_Edit]:
    """Gives C++ linkage to an entry with the name of a C library's function, which would run in its place."""
    for found in _C_FUNCTION.finditer(code):
        end = hasattr(ctypes.CDLL(None), found[2]) and next_mark(code, found.end(2), "{", ";")
        if end and end[0] == "{":
            yield *found.span(1), re.sub(r"\S", " ", text[slice(*found.span(1))])


def rewrite(text: str) -> str:
    """Returns the text as C++, after one new line. What is malformed is left for the compiler to report."""
    code = masked(text)
    edits = [*_launches(code), *_thread_functions(code), *_modes_by_address(code), *_library_names(text, code)]
    edits += [(*use.span(), f"using {use[2]} = Quadruple<{use[1]}>") for use in _VECTOR_TYPE.finditer(code)]
    for qualifier in _QUALIFIER.finditer(code):
        edits += _qualified(code, qualifier)
    for scope in _SCOPE.finditer(code):
        edits += _loops(code, scope.end())
    # The host's compiler is not to see this pragma: the preprocessor leaves a macro in it unexpanded.
    edits += [(pragma.start(), pragma.start() + len(pragma[0].rstrip()), "") for pragma in _UNROLL.finditer(code)]
    return f"{_api_calls(text, code)}\n{edited(text, edits)}"
