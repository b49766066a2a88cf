"""The drawing code of the lessons, a file for each, kept here so that their cells can be about kernels."""
