"""Runs at the start of each Python process that a test starts, because it is on PYTHONPATH."""

import gc

# Importing torch and transformers makes millions of objects that never become garbage. By default,
# Python spends a third of the import's time in looking through them.
gc.set_threshold(200_000)
