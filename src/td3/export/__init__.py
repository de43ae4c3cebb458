"""Exports a policy as a self-contained function from raw observations to environment actions."""

from td3.export.exporting import FORMATS, ExportResult, export

__all__ = ["FORMATS", "ExportResult", "export"]
