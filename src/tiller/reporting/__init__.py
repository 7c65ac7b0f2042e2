"""The HTML report. It is given plain data, and reads no run itself."""

from tiller.reporting.groups import Appraisal, RunSummary
from tiller.reporting.page import render_page

__all__ = ["Appraisal", "RunSummary", "render_page"]
