"""Prepares, runs and grades the agent evals."""
