"""Code that runs inside the kernel and its workers. It uses the standard library alone, and imports no other."""
