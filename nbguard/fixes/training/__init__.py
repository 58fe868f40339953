"""Fixes for models, their loaders and their training loops, on the host and on the device."""
