"""The page in headless Chromium. Loading one is slow, so the tests share them."""

import pytest

from stepwatch import report
from stepwatch.formats.analysis import Bar, Link
from stepwatch.formats.run_folder import RunFolder
from stepwatch.reports.html.assets import plotly_file
from stepwatch.reports.html.render import render
from stepwatch.reports.load.run_record import read_run
from tests.reports.browser import (
    chromium,
    open_page,
    pixels_of,
    place_in,
    swipe,
    tip,
    tip_at,
    wait_for_charts,
)
from tests.reports.made_up import MadeUpRun, long_run, made_up_window, restarted_job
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
    for step in range(1, 51):
        run.train(1, *[10.0] * 2 if step == 30 else [0.1 + step % 7 / 100] * 2)
        run.usage(leaking=2)
    run.pause("validation", 2)
    run.stall(code=MARKUP)
    run.event("pace", train_step=60, steps=10, step_seconds=0.1, phases={MARKUP: 0.1})
    run.event("slowdown", train_step=55, phase=MARKUP, message=MARKUP)
    first = made_up_window(late=1, name=MARKUP, groups=4)
    first.metadata, first.warnings = {MARKUP: [MARKUP]}, [MARKUP]
    first.operations[0].group = first.ranks[0].host = MARKUP
    first.timeline.lanes[0].spans.append(Bar("host", "<b>bold</b>", 0, 90e3))
    first.timeline.lanes[2].spans += [
        Bar("wait", "all_gather", 20e3, 60e3),
        Bar("transfer", "all_gather", 80e3, 15e3),
        Bar("unmatched", "broadcast", 30e3, 5e3),
    ]
    first.links.append(Link(source=0, target=3, kind="measured", bytes=8000, gbps=0.1))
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
        "Throughput",
        "Memory",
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
    assert chart(page, "timeline").locator(".barlayer .point").count() == 4 * 400 + 3 + 4 + 1 + 3


def test_names_stay_text_in_the_page_and_in_the_charts(page):
    timeline = chart(page, "timeline")
    assert tip_at(page, place_in(timeline, 0.02, 1.8))[0] == MARKUP
    assert "<b>bold</b>" in timeline.locator(".bartext").all_text_contents()
    assert MARKUP in page.locator("#steps .legend span").all_text_contents()
    for part in (".facts", "#verdict", "#ranks", ".operations", ".metadata", ".stack"):
        assert MARKUP in page.locator(part).first.text_content()
    assert page.locator("img, main a[href]:not([href^='#stall-']), svg a").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_step_chart_tells_the_step_under_the_pointer_at_any_height(page):
    steps = chart(page, "steps")
    place_in(steps, 0, 0)
    pixel = pixels_of(steps)
    for step in range(11, 51):
        told = tip_at(page, pixel(step + 0.3 * (step % 3 - 1), (20, 110, 220)[step % 3]))
        took = "10 s" if step == 30 else f"{100 + step % 7 * 10} ms"
        assert told[:2] == [f"step {step}", f"took {took}"]
    assert told[-1] == "step 50: a stall of 48 s"
    assert tip_at(page, pixel(55, 110))[:2] == ["steps 51 to 60", "mean 100 ms, slowest 100 ms"]
    assert tip_at(page, place_in(steps, 50.5, 3, "xy2")) == ["after step 50", "validation, 2.0 s"]
    assert tip_at(page, (5, 300)) == []


def test_calls_that_overlap_lie_apart_and_each_tells_its_own_name(page):
    timeline = chart(page, "timeline")
    bars = timeline.evaluate(
        "chart => chart.data.flatMap(each => each.y.map((y, at) => [each.base[at], each.x[at], y]))"
    )
    rows = {(start, length): y for start, length, y in bars}
    assert rows[20, 60] == rows[80, 15] != rows[30, 5]
    for at, row, told in [
        (32, rows[20, 60], ["all_gather", "wait, 60 ms on rank 2"]),
        (32, rows[30, 5], ["broadcast", "unmatched communication, 5 ms on rank 2"]),
        (92, rows[20, 60], ["all_gather", "transfer, 15 ms on rank 2"]),
        (92, rows[30, 5], ["all_reduce", "transfer, 10 ms on rank 2"]),
        (50, rows[30, 5], []),
    ]:
        assert tip_at(page, place_in(timeline, at, row)) == told


def test_the_chart_of_ranks_and_its_table_give_each_name_the_same_figure(page):
    table = page.locator(".rank-figures").first
    names = [name.lower() for name in table.locator("th").all_text_contents()]
    cells = table.locator("tbody tr").first.locator("td")
    values = cells.evaluate_all("cells => cells.map(cell => cell.dataset.value)")
    rank, *parts = tip_at(page, place_in(chart(page, "ranks"), 100, 0))
    assert (rank, len(parts)) == ("rank 0", 4)
    for name, time, _ in (part.rsplit(" ", 2) for part in parts):
        assert float(values[names.index(name)]) == pytest.approx(1e3 * float(time), rel=0.01)


def test_each_ranks_memory_and_the_tokens_can_be_read_off(page):
    told = tip_at(page, place_in(chart(page, "memory"), 16.3, 1))
    assert told[:3] == ["step 50, after 16.4 s", "rank 2: 2.14 GB", "rank 3: 2.03 GB"]
    page.click("#memory [value=device]")
    assert tip_at(page, place_in(chart(page, "memory"), 5, 1))[1] == "rank 3: 40 GB"
    page.click("#throughput [value=tokens]")
    assert tip_at(page, place_in(chart(page, "throughput"), 5, 1))[1] == "tokens: 1.3M a second"


def test_a_stalls_finding_leads_to_the_culprits_stack(page):
    page.locator(".stall").evaluate("stall => { stall.open = false }")
    page.get_by_role("link", name="See the stack").click()
    line = page.locator(".frame.own", has_text="dataset.py:57")
    assert 0 < line.bounding_box()["y"] < 900


def test_a_zoom_outlasts_other_choices_until_a_double_click(page):
    steps = chart(page, "steps")

    def shown(axis):
        return steps.evaluate(f"chart => chart.layout.{axis}axis.range")

    page.mouse.move(*place_in(steps, 20, 100))
    page.mouse.down()
    page.mouse.move(*pixels_of(steps)(40, 100), steps=3)
    page.mouse.up()
    wait_until(lambda: shown("x")[0] > 1, "the zoom")
    for button in ("#steps [value=all]", "#theme", "#theme"):
        page.click(button)
        assert (shown("x"), shown("y")) == (pytest.approx([20, 40], abs=0.5), [0, 10.5])
    assert tip_at(page, place_in(steps, 30, 5))[1] == "took 10 s"
    page.mouse.dblclick(*place_in(steps, 25, 5))
    wait_until(lambda: shown("x") == [0.5, 60.5], "the whole run")
    page.click("#steps [value=usual]")


def test_operations_sort_by_value_with_unknowns_last(page):
    table = page.locator(".operations:visible")

    def column_after_click(name, place):
        table.get_by_role("button", name=name).first.click()
        return table.locator(f"td:nth-child({place})").all_inner_texts()

    assert column_after_click("Size", 4) == ["900 MB", "9 MB", "90 kB", "900 B"]
    assert column_after_click("Size", 4) == ["900 B", "90 kB", "9 MB", "900 MB"]
    assert (
        column_after_click("Of it wait", 7)[-1]
        == column_after_click("Of it wait", 7)[-1]
        == "\N{EN DASH}"
    )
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
    links = chart(page, "links")
    assert links.evaluate("chart => chart.data[0].z[0][3]") is None, "8 kB tell no bandwidth"
    assert tip_at(page, place_in(links, 3, 0)) == [
        "rank 0 to rank 3",
        "8 kB, measured",
        "too little was sent to tell a bandwidth",
    ]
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


def test_a_dark_page_prints_light_whole_and_as_wide_as_paper(page):
    page.click("#theme")
    page.evaluate("""addEventListener("beforeprint", () => { window.printed = {
        text: getComputedStyle(document.querySelector("h1")).color,
        ticks: [...new Set(all(".xtick text").map((tick) => tick.style.fill))],
        widest: Math.max(...all(".main-svg").map((svg) => svg.getBoundingClientRect().width)),
        folded: all("details.finding:not([open])").length,
        height: root.scrollHeight,
    } })""")
    pages = page.pdf(format="Letter").count(b"/Type /Page\n")
    printed = page.evaluate("printed")
    assert (printed["text"], printed["folded"]) == ("rgb(26, 31, 41)", 0)
    assert printed["ticks"] == ["rgb(91, 100, 114)"]
    assert 600 < printed["widest"] < 680
    assert pages >= printed["height"] / (11 * 96)
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(231, 234, 240)"
    assert chart(page, "steps").locator(".main-svg").first.bounding_box()["width"] > 1000
    page.click("#theme")


def test_it_shows_inline_in_a_notebook_and_leaves_its_styles_alone(browser, made, tmp_path):
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<meta charset=utf-8><h1>Mine</h1>{made._repr_html_()}", encoding="utf-8")
    page, faults = open_page(browser, notebook, scheme="dark")
    frame = page.frame_locator("iframe")
    frame.locator("html[data-charts=drawn][data-theme=dark]").wait_for(state="attached")
    assert frame.locator("h1").inner_text() == made.headline
    assert frame.locator(".chart.js-plotly-plot").count() == 7
    assert page.evaluate("getComputedStyle(document.querySelector('h1')).fontSize") == "32px"
    assert faults == []


def sticking_out(page):
    """What is wider than the screen or than its own box, even if that box could be scrolled."""
    page.evaluate("all('details').forEach((each) => { each.open = true })")
    return page.evaluate("""all("html, header *, main, main :not(.chart *, .attempts *)")
        .filter((each) => each.getBoundingClientRect().right > innerWidth
            || each.scrollWidth > each.clientWidth + 1)
        .map((each) => `${each.tagName}.${each.className}`)""")


def test_1024_ranks_and_many_windows_work_on_a_phone(browser, tmp_path):
    run = long_run(tmp_path, ranks=1024, steps=1_000_000, stretches=1000, windows=9)
    run.train(1, 100.0)
    run.train(99_999)
    path = report(run.folder).save("report.html")
    page, faults = open_page(browser, path, width=360, height=740, touch=True)
    wait_for_charts(page)
    assert page.evaluate("root.scrollHeight") < 8000
    assert sticking_out(page) == []
    assert "rank 682" in chart(page, "ranks").locator(".annotation").text_content()
    assert "rank 341" in page.inner_text("#memory .legend"), "the one that leaks"
    legends = """charts => charts.map((chart) => chart.getBoundingClientRect().top
        - chart.previousElementSibling.getBoundingClientRect().bottom)"""
    assert min(page.locator(".chart:visible").evaluate_all(legends)) >= -1

    steps = chart(page, "steps")
    page.touchscreen.tap(*place_in(steps, 1_002_000, 100))
    assert tip(page)[1].endswith("slowest 120 s"), "a peak far narrower than a finger"
    assert page.locator("#tip").evaluate("tip => tip.getBoundingClientRect().right") <= 360
    swipe(page, place_in(steps, 200_000, 100), pixels_of(steps)(600_000, 100))
    zoom = "chart => chart.layout.xaxis.range"
    wait_until(lambda: steps.evaluate(zoom) == pytest.approx([2e5, 6e5], abs=2e4), "the zoom")

    x, y = place_in(steps, 400_000, 50)
    before = page.evaluate("scrollY")
    swipe(page, (x, y), (x, y - 200))
    wait_until(lambda: page.evaluate("scrollY") > before + 100, "the scroll")
    assert faults == []
    page.close()


def test_a_killed_job_shows_its_attempts_in_order_and_their_stacks(browser, tmp_path):
    run, earlier = restarted_job(lambda run_id: tmp_path / run_id)
    earlier[0].cause = MARKUP + "x" * 200
    run.attempt("running", earlier, first_step=600)
    run.beat()
    page, faults = open_page(browser, report(run.folder).save("report.html"), width=360)
    wait_for_charts(page)
    bars = [each.bounding_box() for each in page.locator(".attempts i").all()]
    second = bars[0]["width"] / 120
    assert [(bar["x"] - bars[0]["x"]) / second for bar in bars] == pytest.approx(
        [0, 140, 280], 0.02
    )
    assert page.locator("#attempts .state").all_inner_texts() == ["aborted", "aborted", "killed"]
    assert MARKUP in page.text_content("#attempts")
    page.get_by_text("The job took 3 attempts").click()
    page.get_by_role("link", name="See the stack").click()
    assert 0 < page.get_by_text("wait_in_attempt(2)").bounding_box()["y"] < 900
    assert sticking_out(page) == []
    assert faults == []
    page.close()


def test_a_short_runs_page_has_charts_where_it_was_written_and_words_elsewhere(browser, tmp_path):
    run = MadeUpRun(tmp_path / "my run")
    run.train(50)
    run.end()
    light, _ = render(read_run(RunFolder(run.folder)), None, "short", thrifty=True)
    (path := tmp_path / "report.html").write_text(light, encoding="utf-8")
    page, faults = open_page(browser, path, may_load=[plotly_file().as_uri()])
    wait_for_charts(page)
    assert tip_at(page, place_in(chart(page, "steps"), 20, 50))[0] == "steps 1 to 50"
    assert (faults, page.is_visible("#no-charts")) == ([], False)

    path.write_text(light.replace("plotly.min.js", "gone.js"), encoding="utf-8")
    page.reload()
    page.wait_for_selector("#no-charts")
    assert page.inner_text("#no-charts code") == f"stepwatch report '{run.folder}'"
    assert (page.is_visible("#time"), page.is_visible("#steps")) == (True, False)
    page.close()
