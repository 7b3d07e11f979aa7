"""Drivers put two sides through the same steps and call the judge. They know no framework."""
