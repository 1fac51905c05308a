"""The Python half of the ARC-AGI-3 games. The `envs` crate embeds these files and runs them in its
sandboxes, in a Python that may not have `arc_train` installed."""
