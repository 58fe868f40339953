"""`nbguard explain` on saved web pages."""

import html
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_explain import explained

from nbguard.errors import NbguardError
from nbguard.logs.web_page import page_text

LOG = """Traceback (most recent call last):
  File "<stdin>", line 1, in <module>
  File "/w/a.py", line 3, in <module>
    y = x < 3
TypeError: '<' not supported for <class 'list'> & <module> or "int"
"""
MESSAGE = LOG.splitlines()[-1]
HEAD = (
    "<!DOCTYPE html>\n<html><head><title>CUDA out of memory</title><style>p::after { content: 'Killed' }</style>"
    '<script>let a = "<p>"; alert("\\nOOMKilled")</script></head><body><nav><a href="#">OOMKilled again</a></nav>'
)


def each_line(form):
    return "".join(form.format(html.escape(line)) for line in LOG.splitlines())


PAGES = {
    "plain": LOG,
    "pre": f"{HEAD}<task-lists><pre><code>{html.escape(LOG)}</code></pre></task-lists>",
    "unescaped": f"<html><pre>{LOG}</pre></html>",
    "breaks": "<!-- saved from url=(0014)about:internet -->\n" + HEAD + each_line("{}<br>"),
    "rows": HEAD + "<table>" + each_line("<tr><td>1.5s</td><td>7</td><td><span>{}</span></td></tr>") + "</table>",
    "colours": HEAD + each_line("<div>{}</div>").replace("TypeError", '<span class="red">Type</span>Error'),
    "notebook": f'{HEAD}<div class="jp-InputArea a"><div><pre>MemoryError</pre></div>Killed</div>{html.escape(LOG)}',
    "thread": f"{HEAD}<h1>OOMKilled</h1><blockquote><pre>a\nKilled</pre></blockquote><pre>{html.escape(LOG)}</pre>",
    "fragment": "It says:\n" + each_line('<span class="line">{}</span>\n'),
    "utf-16": (HEAD + html.escape(LOG)).encode("utf-16"),
}


@pytest.mark.parametrize("form", PAGES)
def test_evidence_shows_as_text(form):
    verdict = explained(PAGES[form])
    assert (verdict.cause, verdict.confidence, verdict.real_message) == ("exception", "confirmed", MESSAGE)
    assert verdict.evidence[0].endswith(": TypeError: '<' not …")
    assert (verdict.where.line, verdict.where.source) == (3, "y = x < 3")


def test_a_page_without_text_says_so():
    with pytest.raises(NbguardError, match="web page without text"):
        explained(f"{HEAD}<div id=root></div>")


@pytest.mark.parametrize("form", ['<img src="data:{}">', "<script>{}</script>", "<!--{}-->", "<pre>{}</pre>"])
def test_memory_does_not_grow_with_the_page(form):
    page = (HEAD + form.format("AAAA" * (6 << 20)) + "<p>Killed</p>").encode()
    tracemalloc.start()
    try:
        verdict = explained(page)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert verdict.message == "Killed"
    assert peak_bytes < 12 << 20


fuzz = settings(derandomize=True, database=None, max_examples=80, deadline=None)
SIZES = st.integers(1, 60)


def read_in_chunks(page, size):
    return "".join(page_text(page[at : at + size] for at in range(0, len(page), size)))


@fuzz
@given(st.lists(st.text("ab <>&;#\"'/!-é", min_size=1, max_size=20), max_size=5), SIZES)
def test_a_page_gives_back_its_lines_in_chunks_of_any_size(lines, size):
    page = HEAD + "".join(f'<p title="a>b"><b>{html.escape(line)}</b><!-- a --></p>' for line in lines)
    assert read_in_chunks(page, size).splitlines() == ["", *lines]


PIECES = ["<", ">", "</", "<!", "<![", "]", "<!--", "<?", "&#", "9" * 5000, "x", ";", '"', "=", " ", "div", "<svg>"]


@fuzz
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_broken_markup_keeps_what_came_before(rest):
    assert explained(f"{HEAD}<p>Killed</p>{rest}").message == "Killed"


def test_a_number_that_is_no_character():
    assert explained(f"{HEAD}<p>&#{'9' * 5000};</p><p>Killed</p>").message == "Killed"
