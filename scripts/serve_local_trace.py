#!/usr/bin/env python3
"""Show a trace in Perfetto beside its layer summary. See references/viewer.md."""

import sys

from layertrack.cli.serve import main

if __name__ == "__main__":
    sys.exit(main())
