"""Points, meshes and molecules: generated ones, and those in the reader's files."""
