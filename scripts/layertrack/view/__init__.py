"""Passes and an index to the rows of the output: guides, lanes and crops."""
