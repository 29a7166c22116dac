"""The three renderings of a report, and the stored files that they are made from."""

import io
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.console import Console

from sparkgap.core.errors import UsageError
from sparkgap.measure.compare import compare
from sparkgap.measure.report.blocks import Line, Plot, Plots, Point, Table, table
from sparkgap.measure.report.changes import comparison_page
from sparkgap.measure.report.html import to_html
from sparkgap.measure.report.markdown import to_markdown
from sparkgap.measure.report.pages import page
from sparkgap.measure.report.terminal import show
from sparkgap.measure.results import Reference
from sparkgap.measure.store import MAX_FILE_BYTES, Store
from tests.measure.scripted import Script
from tests.measure.simulation import benched, changed

# Written by release 0.1.0 against the stand-in server. They stay as they are: every later release must open them.
STORED = Path(__file__).parent / "format-1"
HOSTILE = "<script>document.title='x'</script> [red]a[/] | *b* [c](d) \x1b[2J"
BENCH, VERIFY = (Store(STORED).find(str(STORED / f"{name}.json")) for name in ("bench", "verify"))


def terminal(blocks, width=120):
    show(blocks, Console(file=(out := io.StringIO()), width=width))
    return out.getvalue()


def with_model(run, name):
    return run.model_copy(update={"setup": run.setup.model_copy(update={"model": name})})


@pytest.mark.parametrize("render", [terminal, to_markdown, to_html])
def test_every_format_gives_the_figures_and_says_that_published_prompts_differ(render):
    run = BENCH.model_copy(
        update={
            "published": (Reference(label="prose, 1 stream", tok_s=86.4, source="its authors"),),
            "last": (Reference(label="prose, 1 stream", tok_s=2 * BENCH.decode[0].total_tok_s, source="bench-0"),),
        }
    )
    text = " ".join(render(page([run, VERIFY])).split())
    for words in (f"{BENCH.decode[0].total_tok_s:.1f}", "86.4", "prompts differ", "-50%", "bench-0", "tools-cut-off"):
        assert words in text


def test_no_figure_is_cut_in_an_80_column_terminal():
    text = terminal(page([BENCH]), width=80)
    assert all(f"{row.total_tok_s:.1f}" in text for row in BENCH.decode)
    assert max(map(len, text.splitlines())) <= 80


def test_a_terminal_that_knows_only_ascii_still_gets_the_report():
    show(page([BENCH]), Console(file=(out := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))))
    assert b"prose" in out.buffer.getvalue()


def test_a_models_text_stays_text_in_the_terminal_and_in_markdown():
    blocks = [Line(HOSTILE), table([{"A": HOSTILE, "B": "end"}], text=["A", "B"])]
    assert terminal(blocks).count("[red]a[/]") == 2
    assert "\x1b" not in terminal(blocks)
    html = MarkdownIt("commonmark").enable("table").render(to_markdown(blocks))
    assert html.count("<td>") == 2
    assert not any(tag in html for tag in ("<script", "<em", "<a "))


def test_prompts_that_were_sent_together_have_their_own_row_and_curve():
    blocks = page([benched(Script(), changed(kinds=(), prefill_sizes=(1024, 2048), prefill_prompts=(1, 2)))])
    (plot,) = next(block for block in blocks if isinstance(block, Plots)).plots
    curves = {name: [point.x for point in points] for name, points in plot.series.items()}
    assert curves == {"prefill": [1024, 2048], "in 2 prompts": [1024, 2048]}
    rows = next(block for block in blocks if isinstance(block, Table))
    assert [row[rows.header.index("Prompts")].text for row in rows.rows] == ["1", "2", "1", "2"]
    assert "Prompts" not in to_markdown(page([BENCH]))


@pytest.mark.xdist_group("page")  # where Playwright is imported already
def test_the_html_draws_its_plots_in_a_browser_and_fetches_nothing(tmp_path):
    from playwright.sync_api import sync_playwright

    (path := tmp_path / "report.html").write_text(to_html(page([with_model(BENCH, HOSTILE), VERIFY])), encoding="utf-8")
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path="/usr/bin/chromium").new_page()
        fetched = []
        tab.on("request", lambda request: fetched.append(request.url))
        tab.set_viewport_size({"width": 390, "height": 800})
        tab.goto(path.as_uri())
        assert fetched == [path.as_uri()]
        assert "<script>" in tab.locator("h2").first.inner_text()
        assert tab.locator("svg").count() == 4
        assert tab.locator("svg").first.locator("circle").count() == len(BENCH.decode)
        assert tab.evaluate("document.documentElement.scrollWidth") == 390

        # Three plots in a row have the largest labels.
        plots = [Plot("t", "x", {"s": [Point(1, highest)]}) for highest in (0.5, 12_000, 2_400_000)]
        tab.set_viewport_size({"width": 1200, "height": 800})
        tab.set_content(to_html([Plots(plots)]))
        assert {"0.6", "15,000", "2,500,000"} <= set(tab.locator("svg text").all_text_contents())
        assert tab.eval_on_selector_all("svg text", "labels => labels.every(label => label.getBBox().x >= 0)")


def test_a_changed_reply_is_shown_from_where_it_changes():
    def replying(ending):
        task = VERIFY.tasks[0].model_copy(update={"reply": "the same start " * 50 + ending})
        return VERIFY.model_copy(update={"tasks": (task,)})

    text = terminal(comparison_page(compare(replying("north"), replying("south"))), width=200)
    assert "start north" in text
    assert "start south" in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_saved_on_windows_opens(tmp_path, encoding):
    (path := tmp_path / "a.json").write_text(BENCH.model_dump_json(indent=1), encoding=encoding, newline="\r\n")
    assert Store(tmp_path).find(str(path)) == BENCH


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not JSON"),
        (b"[" * 10**5, "not JSON"),
        (b"[1]", "not a sparkgap result"),
        (b'{"format": 2}', "upgrade"),
        (BENCH.model_dump_json().replace('"total_samples":[', '"total_samples":[0,').encode(), "total_samples.0"),
        (b" " * (MAX_FILE_BYTES + 1), "too large"),
    ],
    ids=["empty", "deep", "foreign", "newer", "zero speed", "huge"],
)
def test_a_bad_result_file_is_refused_with_the_reason(tmp_path, content, words):
    (path := tmp_path / "a.json").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        Store(tmp_path).find(str(path))


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from leaves(value[key], (*path, key))


@given(
    st.sampled_from(list(leaves(BENCH.model_dump(mode="json")))),
    st.sampled_from([None, 0, -1, 1e308, 5e-324, 10**400, "", "\ud800", [], {}, [1], True]),
)
def test_an_edited_result_is_refused_or_can_be_shown_and_compared(tmp_path_factory, where, value):
    data = parent = BENCH.model_dump(mode="json")
    for key in where[:-1]:
        parent = parent[key]
    parent[where[-1]] = value
    (path := tmp_path_factory.getbasetemp() / "edited.json").write_text(json.dumps(data))
    with suppress(UsageError):
        run = Store(path.parent).find(str(path))
        assert b"</html>" in to_html([*page([run]), *comparison_page(compare(BENCH, run))]).encode()


def test_stored_runs_are_found_by_age_and_id_and_the_last_like_one_is_set_beside(tmp_path):
    store = Store(tmp_path)
    store.save(BENCH.model_copy(update={"id": "bench-1"}))
    store.save(with_model(BENCH, "another").model_copy(update={"id": "bench-2"}))
    (tmp_path / "bench-3.json").write_text("{")
    assert [store.find(name).id for name in ("bench", "bench~1", "bench-1")] == ["bench-2", "bench-1", "bench-1"]
    assert {reference.source for reference in store.beside_last(BENCH).last} == {"bench-1"}
    with pytest.raises(UsageError, match="no stored run"):
        store.find("bench~2")


def test_a_result_that_a_json_tool_rewrote_with_format_1_0_opens(tmp_path):
    (path := tmp_path / "run.json").write_text(
        json.dumps(json.loads((STORED / "bench.json").read_text()) | {"format": 1.0})
    )
    assert Store(tmp_path).find(str(path)) == BENCH
