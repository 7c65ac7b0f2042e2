"""The HTML report. It is given plain data, and reads no run itself."""

from tiller.reporting.groups import Appraisal, Trial
from tiller.reporting.page import render_page

__all__ = ["Appraisal", "Trial", "render_page"]
