"""Bytes to a small index of the events that matter, and splices back to bytes."""
