"""The loopback server that shows a trace in Perfetto, beside its summary."""
