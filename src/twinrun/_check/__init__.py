"""From a request to a report: which sides to open, and which driver to give them to."""
