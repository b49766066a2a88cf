"""Figures and source listings for a notebook."""
