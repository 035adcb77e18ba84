"""What a page says, without a browser."""

import base64
import gzip
import html
import json
import re


def text_of(page):
    body = page.html.partition("<main>")[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def chart_data(page):
    packed = page.html.partition('id="chart-data"')[2].partition(">")[2].partition("<")[0]
    return json.loads(gzip.decompress(base64.b64decode(packed)))
