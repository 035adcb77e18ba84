"""The README's picture of a report, from a run folder such as `stepwatch demo` leaves.

python -m benchmarks.screenshot RUN_DIR [-o docs/report.png] [--dark] [--whole]
"""

import argparse
import io
import tempfile
from pathlib import Path

from PIL import Image

from stepwatch import report
from tests.reports.browser import chromium, open_page, wait_for_charts

WIDTH = 1120
# Hidden so that the picture stays short. Stacks would also show this machine's paths.
LEFT_OUT = (
    "header, footer, #stalls, #notes, #goodput, .pair, .part, .metadata, .card:has(.operations), "
    ".card details, .card:has([data-chart=ranks])"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="RUN_DIR")
    parser.add_argument("-o", "--output", default="docs/report.png")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--whole", action="store_true", help="leave no part of the page out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        path = report(arguments.folder).save(Path(scratch, "report.html"))
        scheme = "dark" if arguments.dark else "light"
        page, faults = open_page(browser, path, scheme, WIDTH, height=400)
        wait_for_charts(page)
        assert not faults, faults
        if not arguments.whole:
            page.add_style_tag(content=f"{LEFT_OUT} {{ display: none }}")
        picture = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE).save(
        arguments.output, optimize=True
    )
    print(f"wrote {arguments.output}, {Path(arguments.output).stat().st_size / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
