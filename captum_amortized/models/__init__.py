"""The kinds of model, each with its public wrapper, and the registry that lists them."""
