"""What a page embeds: our own templates, styles and scripts, and plotly.js."""

import base64
import functools
import re
from importlib.util import find_spec
from pathlib import Path

from isal import igzip


def source(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def pack(content: bytes) -> str:
    """Gzip as base64, for the browser's DecompressionStream. No text in it can close a tag."""
    return base64.b64encode(igzip.compress(content, compresslevel=3, mtime=0)).decode()


def compact(name: str) -> str:
    """A style sheet or script without its indentation and its lines of comment."""
    return re.sub(r"(?m)^\s*((//.*|/\*.*\*/)\n\s*)*", "", source(name))


@functools.cache
def chart_scripts_packed(with_windows: bool) -> str:
    names = ["drawing.js", "pointer.js", "run_charts.js", *["window_charts.js"] * with_windows]
    return pack("".join(['"use strict";', *map(compact, names)]).encode())


def plotly_file() -> Path:
    """Found without importing the package, which is slow."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("the report needs the package plotly: pip install plotly")
    return Path(spec.origin).absolute().with_name("package_data") / "plotly.min.js"


@functools.cache
def plotly_packed() -> str:
    return pack(plotly_file().read_bytes())
