"""Reports for a terminal and for programs."""
