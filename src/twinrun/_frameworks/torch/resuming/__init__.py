"""A case as two scripts: one that saves on its way, and one that goes on from there."""
