"""The Python half of the `envs` crate: the worker processes that run a user's environment class,
tools, reward functions and shaping function. `__main__.py` is the entry point."""
