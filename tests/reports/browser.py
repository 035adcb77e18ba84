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


def open_page(browser, path, scheme="light", width=1220, height=900):
    """The page, and a list that gathers its errors and its requests for anything else."""
    size = {"width": width, "height": height}
    page = browser.new_page(viewport=size, color_scheme=scheme, offline=True)
    page.set_default_timeout(PATIENCE_MS)
    address, faults = Path(path).resolve().as_uri(), []
    own = (address, "data:", "blob:")
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.on("request", lambda asked: asked.url.startswith(own) or faults.append(asked.url))
    page.goto(address)
    return page, faults


def wait_for_charts(page):
    page.wait_for_selector("html[data-charts=drawn], html[data-charts=failed]", state="attached")
    assert page.text_content("#chart-fault") == ""
