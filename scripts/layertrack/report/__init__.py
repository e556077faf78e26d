"""Passes to figures: the summary, JSON, CSV and HTML."""
