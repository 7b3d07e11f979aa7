"""The processes of several ranks: their messages, their supervision, and their answer."""
