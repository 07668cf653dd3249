"""The rewriter on generated programs. Each form states, token by token, what it must become."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from bn3dlab.emulator.rewriter import DEVICE_MARK, rename_device_functions, rewrite

EMU = ":: bn3dlab :: emu ::"
LOOKALIKES = [
    *("k<<<1>>>(x);", "__ubuf__ float a[4];", "__simd_vf__ void f() {", "for (;i;)", "f<up>(", "#pragma unroll 2"),
    *("}", "{", ")", "(", ";", "'", "twin", DEVICE_MARK, "static constexpr CastTrait plain"),
]
lookalikes = st.sampled_from(LOOKALIKES)
literals = st.one_of(
    lookalikes.map('"{}"'.format),
    lookalikes.map('"\\" // {} \\\\"'.format),
    lookalikes.map('R"x(\n{}\n)")x"'.format),
    st.sampled_from(["'\"'", "'}'", "'('", "';'", "'\\''", "1'000'000"]),
)
gaps = st.one_of(
    st.sampled_from(["", " ", "\t ", "\n", "\n\n  ", '\n# 7 "dir {(/k;.asc" 3 4\n']),
    lookalikes.map(' /* {}\n" */ '.format),
    lookalikes.map(" // {}\n".format),
)


# A program is a list of steps: a token of the source or None, and the tokens that the result has in its place.
def kept(*words):
    return [(word, [word]) for text in words for word in text.split()]


def literal(text):
    return [(text, [text])]


def changed(word, result):
    return [(word, result.split())]


def added(result):
    return changed(None, result)


@st.composite
def launch(draw):
    name = draw(st.sampled_from(["k", "add_operator", "a :: k", ":: a :: b :: k", ":: k", "done :: k"]))
    template = draw(st.sampled_from(["", "< 1 >", "< A < B > , ( 2 > 1 ) >", "< sizeof ( T ) >"]))
    grid = draw(st.sampled_from(["1", "n , nullptr , stream", "( 8 >> 2 )", "count < A < B < C > > > ( n )"]))
    return [
        *kept(draw(st.sampled_from(["", "if ( x )", "if ( x ) ; else", "return", "case 1 : ;"]))),
        *added(f"{EMU} launcher ( [ & ] ( auto & ... bn3dlab_arguments ) {{"),
        *kept(name, template),
        *changed("<<<", f'( bn3dlab_arguments ... ) ; }} , "{name.replace(" ", "")}" , {EMU} Grid ('),
        *kept(grid),
        *changed(">>>", ") )"),
        *kept("("),
        *literal(draw(literals)),
        *kept(") ;"),
    ]


@st.composite
def ub_array(draw):
    return [
        *changed("__ubuf__", f"auto & tile = {EMU} ub_array <"),
        *kept(draw(st.sampled_from(["float", "std :: uint8_t", "unsigned int", "typename T :: type"]))),
        *changed("tile", ""),
        *kept(draw(st.sampled_from(["[ 64 ]", "[ 2 ] [ n * 8 ]", "[ sizes [ 0 ] ]", "[ most ( 1 , 2 ) ]"]))),
        *added('> ( "tile" )'),
        *kept(";"),
    ]


UNTOUCHED = [
    *("my__ubuf__ = __ubuf__2 ;", "not__simd_vf__ ( ) ;", "f < plain > ( x ) ;", "g ( up , up ) ;", "twin ( ) ;"),
    *("friend S & operator << < T > ( A < B < C > > > ( x ) ) ;", "for ( ; ; ) { }", "for ( auto x : xs ) { }"),
]
simple = st.one_of(
    st.sampled_from(UNTOUCHED).map(kept),
    literals.map(lambda text: [*kept("print ("), *literal(text), *kept(") ;")]),
    st.sampled_from(["float * p = q [ 1 ] ;", "float * table [ 4 ] ;"]).map(
        lambda rest: [*changed("__ubuf__", ""), *kept(rest)]
    ),
    st.just([*kept("Cast < A ,"), *added("* &"), *kept("up > ( x ) ;")]),
    launch(),
    ub_array(),
)


@st.composite
def loop(draw, in_vector_code, depth):
    pragma, turns = draw(st.sampled_from([("", 1), (" 4", 4), ("(2)", 2), (" kTurns", "kTurns"), (" MACRO", 1)]))
    unrolled = draw(st.booleans())
    condition = [*kept("i < f ("), *literal(draw(literals)), *kept(")")]
    if in_vector_code:
        ending = f") ) , {turns if unrolled else 1} )"
        condition = [*added(f"{EMU} loop_test ( bool ( ("), *condition, *added(ending)]
    return [
        *(changed(f"\n#pragma unroll{pragma}\n", "") if unrolled else []),
        *kept("for ( int i = g ( 0 ) ;"),
        *condition,
        *kept("; ++ i ) {"),
        *draw(statements(in_vector_code, depth + 1)),
        *kept("}"),
    ]


@st.composite
def vector_scope(draw, depth):
    opening = f'if ( {EMU} VectorScope bn3dlab_scope {{ "__VEC_SCOPE__" }} ; bn3dlab_scope.runs ) {{'
    return [*kept(opening), *draw(statements(True, depth + 1)), *kept("}")]


def statements(in_vector_code, depth=0):
    kinds = [simple, loop(in_vector_code, depth), vector_scope(depth)] if depth < 2 else [simple]
    chosen = st.sampled_from(kinds).flatmap(lambda kind: kind)
    return st.lists(chosen, max_size=3).map(lambda lists: [step for steps in lists for step in steps])


@st.composite
def function(draw):
    qualifier = draw(st.sampled_from(["", "__simd_vf__", "__simd_callee__"]))
    head = [
        *(changed(qualifier, "") if qualifier else []),
        *kept(draw(st.sampled_from(["void", "inline void", "__attribute__ ( ( always_inline ) ) void"]))),
        *kept("work", draw(st.sampled_from(["( )", "< half > ( int n )", "( S s = S { } )"]))),
    ]
    if draw(st.integers(0, 5)) == 5:
        return [*head, *kept(";")]
    scope = f'{EMU} VectorScope bn3dlab_function {{ "work" }} ; if ( ! bn3dlab_function . runs ) return ;'
    announcement = scope if qualifier == "__simd_vf__" else ""
    return [*head, *changed("{", f"{{ {announcement}"), *draw(statements(bool(qualifier))), *kept("}")]


def assert_becomes(steps, spacing, transform):
    """Lays the source out with the gaps, in turn. The result must have each token and each gap on its own line."""
    source, expected = "", []
    for number, (word, result) in enumerate(steps):
        gap = spacing[number % len(spacing)] if word else ""
        # Two words need a space, as do two operators that would read as another.
        if word and not gap and re.fullmatch(r"""[\w'"]{2}|::|<<|>>""", source[-1:] + word[0]):
            gap = " "
        source += gap + (word or "")
        expected += [gap, *result, "\n" * (word or "").count("\n") if result != [word] else ""]
    found = transform(source)
    assert tokens(found) == tokens(" ".join(expected)), source
    assert found.count("\n") == source.count("\n")


def tokens(text):
    """Returns the tokens of the code, and the comments and line markers. Each of the source's own has its line."""
    pattern = r"""(?s)(/\*.*?\*/|//[^\n]*|# 7[^\n]*)|R"x\(.*?\)x"|"(?:\\.|[^"\\])*"|\d[\d']*|'\\?.'|\w+|\S"""
    code, comments = [], []
    for found in re.finditer(pattern, text):
        line = None if is_added(found[0]) else text.count("\n", 0, found.start())
        (comments if found[1] else code).append((found[0], line))
    return code, comments


def is_added(token):
    """Returns whether the rewriter may write the token, which it is free to put on either side of a gap."""
    ours = "bn3dlab emu launcher auto bn3dlab_arguments loop_test bool 1 2 4 kTurns"
    return token in ours.split() or (len(token) == 1 and not token.isalnum())


spacings = st.lists(gaps, min_size=1, max_size=7)


@settings(max_examples=250)
@given(st.lists(function(), min_size=1, max_size=2), spacings)
def test_each_form_is_rewritten_on_its_lines_whatever_the_spacing_and_nothing_else_is(functions, spacing):
    steps = kept("constexpr int kTurns = 2 ; static constexpr R :: CastTrait up = { } ;")
    steps += [step for own in functions for step in own]
    assert_becomes(steps, spacing, lambda text: rewrite(text).removeprefix("\n"))


@given(st.lists(st.tuples(st.booleans(), st.booleans(), literals), min_size=1, max_size=3), spacings)
def test_only_the_devices_code_has_its_twins_renamed(functions, spacing):
    steps = []
    for on_device, has_body, text in functions:
        twin = changed("twin", "twin_on_device") if on_device else kept("twin")
        steps += [*(kept(DEVICE_MARK) if on_device else []), *kept("int"), *twin, *kept("( S s = { } )")]
        body = [*kept("{ { f ("), *literal(text), *kept(", twins , my_twin ) ; }"), *twin, *kept("( ) ; }")]
        steps += body if has_body else kept(";")
    assert_becomes(steps, spacing, lambda text: rename_device_functions(text, ["twin", "other"]))


FRAGMENTS = [*LOOKALIKES, "<<<", ">>>", ">>>(", "__ubuf__", "__simd_vf__", "__simd_callee__", "for (", "[", "]", "k"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*FRAGMENTS, "\n", " ", '"', "/*", "*/", "//", "<", ">", "::"]), max_size=25))
def test_malformed_text_keeps_its_lines_for_the_compiler_to_report(fragments):
    text = "".join(fragments)
    assert rewrite(text).count("\n") == text.count("\n") + 1


def test_a_shift_operator_with_template_arguments_is_no_launch():
    text = "friend S& operator<<<T>(S&, A<B<C>>>(x));"
    assert rewrite(text) == f"\n{text}"


def test_an_entry_with_a_c_librarys_name_loses_its_c_linkage_in_every_translation():
    assert ["extern" in rewrite('extern "C" void remove(int) {}') for _ in range(2)] == [False, False]
