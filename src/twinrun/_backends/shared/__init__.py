"""What the sides of every framework need, in plain Python."""
