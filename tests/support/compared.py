"""Run --compare on two recordings or files."""

import pytest

from support.product import label
from support.timed import saved


def compare(folder, base, new, *flags):
    base, new = (
        side if hasattr(side, "exists") else saved(folder, side, name)
        for side, name in ((base, "before.json"), (new, "after.json"))
    )
    return label(new, "--compare", base, "--tables-only", *flags)


def said(folder, base, new, *flags):
    return " ".join(compare(folder, base, new, *flags).succeeded().stdout.split())


def compared(folder, base, new, *flags):
    """The summary, once it is seen to account for all of the difference."""
    found = compare(folder, base, new, "--json", *flags).succeeded().summary
    for entry in found["comparison"]:
        for side in ("base_", ""):
            own_us = sum(kernel[f"{side}us"] for kernel in entry["kernels"])
            assert own_us + entry[f"{side}idle_us"] == pytest.approx(entry[f"{side}wall_us"])
            assert sum(part[f"{side}us"] for part in entry["parts"].values()) == pytest.approx(own_us)
    pairs = found["compared"]["budgets"]
    tables = [table for pair in pairs for table in (pair["rows"], pair["operators"], [*pair["causes"], pair]) if table]
    for *rows, total in tables + [entry["changes"] for entry in found["comparison"]]:
        for key in ("base_us", "us"):
            assert sum(row[key] for row in rows) == pytest.approx(total[key])
    return found
