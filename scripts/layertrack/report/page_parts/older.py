"""Until its caller has moved."""

from layertrack.report.stored import opened as with_current_keys

__all__ = ["with_current_keys"]
