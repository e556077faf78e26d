"""Until its caller has moved."""

from layertrack.report.typical import METHOD

__all__ = ["METHOD"]
