"""An index to proven passes, or to reasons. Only this package decides a layer number."""
