"""Fixed words that stand in a trace. A probe needs them, and must not pay for importing the schema."""

# The keys of a census's `parts`. The first four do not overlap.
WEIGHTS, GRADIENTS, OPTIMIZER_STATE, GRAPH = "weights", "gradients", "optimizer", "graph"
VIEWS = "views"  # kept by a view of at most half of it
FLOAT64 = "float64"  # in NumPy's arrays of that type, and so in pandas' columns
TEXT = "text"  # in arrays and columns of strings
SHARED = "shared"  # in /dev/shm
COPIED = "copied"  # in a forked process: on pages that it no longer shares
