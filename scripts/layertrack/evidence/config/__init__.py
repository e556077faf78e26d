"""What a model's config says of its layers: `files` finds it, `stacks` reads the depths, `layer_kinds` the kinds."""
