"""Passes as typed figures: own time, groups, the typical layer, stalls, ranks and comparisons."""
