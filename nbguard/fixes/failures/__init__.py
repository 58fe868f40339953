"""Fixes for the failures that are not about memory, and the ways to find out more."""
