#!/usr/bin/env python3
"""Add verified layer guides (L0, L1, ...) to a copy of a Torch Profiler trace. See --help."""

import sys

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        print("Error: this needs Python 3.10 or newer. Run it with a newer python3.", file=sys.stderr)
        sys.exit(2)
    from layertrack.cli.add import main

    sys.exit(main())
