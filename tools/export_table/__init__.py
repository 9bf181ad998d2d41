"""Runs the conformance cases through each export format, and writes the table of docs/export.md."""
