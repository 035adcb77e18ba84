"""Headless Chromium, cut off from the network."""

from contextlib import contextmanager
from pathlib import Path

from tests.support.needs import need_module, need_program

PATIENCE_MS = 180_000


@contextmanager
def chromium():
    need_module("playwright")
    program = need_program("chromium", "chromium-browser", "google-chrome")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        yield browser
        browser.close()


def open_page(browser, path, scheme="light", width=1220, height=900, touch=False, may_load=()):
    """The page, and a list that gathers its errors and its requests for anything else."""
    size = {"width": width, "height": height}
    page = browser.new_page(viewport=size, color_scheme=scheme, offline=True, has_touch=touch)
    page.set_default_timeout(PATIENCE_MS)
    address, faults = Path(path).resolve().as_uri(), []
    own = (address, "data:", "blob:", *may_load)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.on("request", lambda asked: asked.url.startswith(own) or faults.append(asked.url))
    page.goto(address)
    return page, faults


def wait_for_charts(page):
    page.wait_for_selector("html[data-charts]", state="attached")
    assert page.get_attribute("html", "data-charts") == "drawn", page.text_content("#chart-fault")


def place_in(chart, x, y, subplot="xy"):
    """The pixel of a place that is given in the axes' units. The chart is scrolled into view."""
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    # A scroll hides the tip, and the page hears of it only with its next frame.
    chart.evaluate("() => new Promise(requestAnimationFrame)")
    return pixels_of(chart, subplot)(x, y)


def pixels_of(chart, subplot="xy"):
    box = chart.locator(f".nsewdrag[data-subplot={subplot}]").bounding_box()
    ranges = f"chart => [chart.layout.xaxis.range, chart.layout.yaxis{subplot[2:]}.range]"
    (left, right), (low, high) = chart.evaluate(ranges)
    return lambda x, y: (
        box["x"] + box["width"] * (x - left) / (right - left),
        box["y"] + box["height"] * (y - high) / (low - high),
    )


def tip_at(page, pixel):
    page.mouse.move(*pixel)
    return tip(page)


def tip(page):
    return page.evaluate("tip.hidden ? [] : [...tip.children].map(line => line.textContent)")


def swipe(page, start, end):
    """With a finger, as the browser itself takes it: it may scroll."""
    screen = page.context.new_cdp_session(page)
    for part in range(9):
        x, y = (a + (b - a) * part / 8 for a, b in zip(start, end, strict=True))
        touch = {"type": "touchMove" if part else "touchStart", "touchPoints": [{"x": x, "y": y}]}
        screen.send("Input.dispatchTouchEvent", touch)
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
