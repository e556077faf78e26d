"""The HTML summary of a report, shared by the `--html` page and the viewer."""
