"""One module for each command; these are also the Python API."""
