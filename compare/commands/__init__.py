"""One module for each command: a thin layer over a Python function."""
