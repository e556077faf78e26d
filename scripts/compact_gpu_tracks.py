#!/usr/bin/env python3
"""Put each GPU's streams on a few lanes, or restore a view's source. See --help."""

import sys

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        print("Error: this needs Python 3.10 or newer. Run it with a newer python3.", file=sys.stderr)
        sys.exit(2)
    from layertrack.cli.compact import main

    sys.exit(main())
