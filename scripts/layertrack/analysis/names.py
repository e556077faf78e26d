"""The old place of kernel_names.py, until its callers have moved."""

from layertrack.kernel_names import Name, parse, words
from layertrack.kernel_names import short_name as brief
from layertrack.kernel_names import short_names as distinct_briefs

__all__ = ["Name", "brief", "distinct_briefs", "parse", "words"]
