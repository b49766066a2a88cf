"""One file for each mesh format. Each turns a file into the `Contents` of `cells.py`."""
