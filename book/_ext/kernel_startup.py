"""Runs in each chapter's kernel when the book is built."""

import os
import warnings

import plotly.io
from plotly.io.base_renderers import MimetypeRenderer


class ScriptlessHtmlRenderer(MimetypeRenderer):
    """An HTML renderer for pages that already load plotly.js. Plotly's renderers use a CDN."""

    def to_mimebundle(self, figure: dict) -> dict[str, str]:
        options = {"full_html": False, "include_plotlyjs": False, "config": {"responsive": True}}
        return {"text/html": plotly.io.to_html(figure, **options)}


plotly.io.renderers["book"] = ScriptlessHtmlRenderer()
plotly.io.renderers.default = "plotly_mimetype+book"
os.environ["TQDM_DISABLE"] = "1"
warnings.filterwarnings("ignore", "IProgress not found")  # raised when pooch imports tqdm
