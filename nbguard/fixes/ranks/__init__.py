"""Fixes for several processes on one host: ranks, pools, and what they offload or pin."""
