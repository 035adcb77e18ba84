"""What every page embeds: our own templates, styles and scripts, and plotly.js."""

import base64
import functools
from importlib.util import find_spec
from pathlib import Path

from isal import igzip


def source(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def pack(content: bytes) -> str:
    """Gzip as base64, for the browser's DecompressionStream. No text in it can close a tag."""
    return base64.b64encode(igzip.compress(content, compresslevel=3, mtime=0)).decode()


@functools.cache
def plotly_packed() -> str:
    """Read from the installed package, which is slow to import. Unpacked, it alone is near 5 MB."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("the report needs the package plotly: pip install plotly")
    return pack(Path(spec.origin).with_name("package_data").joinpath("plotly.min.js").read_bytes())
