"""A self-contained HTML report about one or more runs or groups."""

from td3.report.page import write_report

__all__ = ["write_report"]
