"""Results as tables and figures: in the terminal, and as one HTML page beside CSV and JSON."""

from wolfling.lab.report.document import Report, Section
from wolfling.lab.report.figures import Curves, close_up, draw_curves, panels
from wolfling.lab.report.tables import Estimate, Row

__all__ = ["Curves", "Estimate", "Report", "Row", "Section", "close_up", "draw_curves", "panels"]
