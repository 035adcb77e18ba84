"""The page in headless Chromium. Loading one is slow, so the tests share them."""

import pytest

from stepwatch import report
from stepwatch.formats.analysis import Bar
from tests.reports.browser import chromium, open_page, wait_for_charts
from tests.reports.made_up import MadeUpRun, long_run, made_up_window
from tests.support.waiting import wait_until

MARKUP = '</script><img src=x onerror="window.ran=1"><a href="x">link</a> &amp; %{x} {{ 7*7 }}'


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A run with everything in it, and markup wherever a name can come from outside."""
    run = MadeUpRun(tmp_path_factory.mktemp("run"), ranks=4, host=MARKUP, framework=MARKUP)
    run.train(50)
    run.pause("validation", 2)
    run.stall(code=MARKUP)
    run.event("pace", train_step=60, steps=10, step_seconds=0.1, phases={MARKUP: 0.1})
    run.event("slowdown", train_step=55, phase=MARKUP, message=MARKUP)
    first = made_up_window(late=1, name=MARKUP, groups=4)
    first.metadata, first.warnings = {MARKUP: [MARKUP]}, [MARKUP]
    first.operations[0].group = first.ranks[0].host = MARKUP
    first.timeline.lanes[0].spans.append(Bar("host", "<b>bold</b>", 0, 90e3))
    run.profile(first, made_up_window(late=2, first_step=40, saving_pct=5))
    run.paces({0: {"host": MARKUP}})
    run.end()
    return report(run.folder)


@pytest.fixture(scope="module")
def opened(browser, made, tmp_path_factory):
    page, faults = open_page(browser, made.save(tmp_path_factory.mktemp("page") / "report.html"))
    wait_for_charts(page)
    return page, faults


@pytest.fixture
def page(opened):
    page, faults = opened
    yield page
    assert faults == []


def chart(page, name):
    return page.locator(f".chart[data-chart={name}]:visible")


def test_the_verdict_comes_first_and_every_part_is_drawn(page):
    assert page.locator("h1").bounding_box()["y"] < 200
    assert [
        title.strip() for title in page.locator("h2:visible, h3:visible").all_inner_texts()
    ] == [
        "Step time over the run",
        "Where the time went",
        "Each rank's own work",
        "Profile of",
        "Compute, transfer and wait for each rank",
        "Who made whom wait",
        "Communication matrix",
        "Operations",
        "Timeline of step 8 across ranks",
        "Stalls",
    ]
    marks = chart(page, "steps").locator(".y2tick").all_text_contents()
    assert {mark.strip() for mark in marks} == {"stall", "alert", "profile", "validation"}
    assert "straggler: rank 1" in chart(page, "ranks").text_content()
    assert chart(page, "waits").locator(".hm image").count() == 1
    assert chart(page, "links").locator(".scatterlayer .point").count() == 1, "the slow link"
    assert chart(page, "timeline").locator(".barlayer .point").count() == 4 * 400 + 3 + 4 + 1


def test_names_stay_text_in_the_page_and_in_the_charts(page):
    timeline = chart(page, "timeline")
    timeline.evaluate("chart => Plotly.Fx.hover(chart, [{curveNumber: 1, pointNumber: 0}])")
    hovered = timeline.locator(".hovertext").text_content()
    assert MARKUP.replace(" ", "") in hovered.replace(" ", "")
    assert "<b>bold</b>" in timeline.locator(".bartext").all_text_contents()
    assert MARKUP in chart(page, "steps").locator(".legendtext").all_text_contents()
    for part in (".facts", "#verdict", "#ranks", ".operations", ".metadata", ".stack"):
        assert MARKUP in page.locator(part).first.text_content()
    assert page.locator("main img, main a[href], main svg a").count() == 0
    assert page.evaluate("window.ran") is None


def test_operations_sort_by_value_with_unknowns_last(page):
    table = page.locator(".operations:visible")

    def column_after_click(name, place):
        table.get_by_role("button", name=name).first.click()
        return table.locator(f"td:nth-child({place})").all_inner_texts()

    assert column_after_click("Size", 4) == ["900 MB", "9 MB", "90 kB", "900 B"]
    assert column_after_click("Size", 4) == ["900 B", "90 kB", "9 MB", "900 MB"]
    assert column_after_click("Wait", 7)[-1] == column_after_click("Wait", 7)[-1] == "\N{EN DASH}"
    assert column_after_click("Operation", 1)[::3] == ["all_gather", "broadcast"]


def test_dragging_zooms_the_timeline(page):
    timeline = chart(page, "timeline")
    timeline.scroll_into_view_if_needed()
    box = timeline.locator(".nsewdrag").bounding_box()
    middle = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + 0.5 * box["width"], middle)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.75 * box["width"], middle, steps=3)
    page.mouse.up()
    wait_until(lambda: timeline.evaluate("chart => chart.layout.xaxis.range[0] > 0"), "the zoom")
    start, end = timeline.evaluate("chart => chart.layout.xaxis.range")
    assert (start, end) == pytest.approx((50, 75), abs=5)


def test_the_matrix_switches_between_kinds_and_measures(page):
    def largest_after_click(name):
        page.locator(".choice:visible").get_by_role("button", name=name).click()
        wait_for_charts(page)
        return chart(page, "links").evaluate("chart => chart.data[0].zmax")

    assert largest_after_click("Modelled") == 90
    assert 9 < largest_after_click("Bandwidth") < 11
    largest_after_click("Measured")
    assert largest_after_click("Bytes") == 4


def test_another_window_can_be_chosen(page):
    for number, late in (("1", 2), ("0", 1)):
        page.select_option("#window", number)
        wait_for_charts(page)
        assert f"straggler: rank {late}" in chart(page, "ranks").text_content()


def test_dark_reaches_the_charts(page):
    for card in ("rgb(25, 29, 37)", "rgb(255, 255, 255)"):
        page.click("#theme")
        wait_for_charts(page)
        shown = chart(page, "steps").locator(".main-svg").first
        assert shown.evaluate("svg => getComputedStyle(svg).backgroundColor") == card


def test_it_shows_inline_in_a_notebook_and_leaves_its_styles_alone(browser, made, tmp_path):
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<meta charset=utf-8><h1>Mine</h1>{made._repr_html_()}", encoding="utf-8")
    page, faults = open_page(browser, notebook, scheme="dark")
    frame = page.frame_locator("iframe")
    frame.locator("html[data-charts=drawn][data-theme=dark]").wait_for(state="attached")
    assert frame.locator("h1").inner_text() == made.headline
    assert frame.locator(".chart.js-plotly-plot").count() == 5
    assert page.evaluate("getComputedStyle(document.querySelector('h1')).fontSize") == "32px"
    assert faults == []


def test_1024_ranks_stay_readable_even_on_a_narrow_screen(browser, tmp_path):
    run = long_run(tmp_path, ranks=1024, steps=1_000_000, stretches=1000)
    page, faults = open_page(browser, report(run.folder).save("report.html"), width=700)
    wait_for_charts(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 700
    assert page.evaluate("document.documentElement.scrollHeight") < 7000
    assert "rank 682" in chart(page, "ranks").locator(".annotation").text_content()
    assert "straggler: rank 682" in chart(page, "timeline").text_content()
    assert faults == []
