"""What the ball query and the neighbor list share."""
