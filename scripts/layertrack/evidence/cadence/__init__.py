"""The `cadence` method: a known depth, a shown start, and kernels that recur once a layer in step."""
