"""The ready model: onepass, opened to any predicate."""
