"""Check a case against sketches of an earlier run."""
