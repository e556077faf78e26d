"""The `scopes` method: a host scope for each layer, or a layer path on the kernel itself."""
