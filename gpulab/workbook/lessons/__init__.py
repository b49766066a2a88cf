"""What the lessons ask of a reader: exercises, and the baselines to beat."""
