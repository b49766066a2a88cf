"""A reader for each kind of structure file. Each returns ASE's `Atoms`, and warns of what it leaves out."""
