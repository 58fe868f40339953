"""Everything that touches IPython: the magics, the live view and the notice after a restart."""
