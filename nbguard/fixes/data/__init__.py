"""Fixes for arrays, tables and collections, and for what else takes room beside them."""
