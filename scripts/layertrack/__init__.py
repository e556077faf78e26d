"""Shared code of the three scripts. Data flows one way: trace, evidence, view, report."""
