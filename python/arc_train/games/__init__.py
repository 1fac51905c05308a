"""ARC-AGI-3. The `arc-games` crate embeds these files, and runs them in its sandboxes."""
