"""Until its caller has moved."""

from layertrack.report.page_parts.markup import role_class

__all__ = ["role_class"]
