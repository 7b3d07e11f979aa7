"""A case as a script of twinrun's own: to save and resume it, or to run it on ranks."""
