"""Users' text in a report, as a CommonMark parser that we did not write reads it."""

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from shardflow.tasks.markdown import block, code, table
from shardflow.wording import printable

PARSER = MarkdownIt("commonmark").enable("table")
TEXTS = st.text("a `|\\*_[]()<>&#!\n~", min_size=1, max_size=12).filter(lambda text: text.strip(" "))


@given(TEXTS, TEXTS)
def test_any_text_stays_code_in_its_own_cell(first, second):
    tokens = PARSER.parse(table(["A", "B"], [[code(first), code(second)]]))
    cells = [token.children for token in tokens if token.type == "inline"][2:]
    assert [[(part.type, part.content) for part in cell] for cell in cells] == [
        [("code_inline", printable(text).replace("\\|", "\\\\x7c"))] for text in (first, second)
    ]


@given(st.lists(TEXTS, min_size=1, max_size=3))
def test_no_text_ends_a_block(lines):
    (token,) = PARSER.parse(block(lines))
    assert token.content.splitlines() == list(map(printable, lines))
