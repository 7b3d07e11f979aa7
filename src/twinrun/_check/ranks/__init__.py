"""The processes of several ranks: their messages, their supervision, and their answer."""

TIMEOUT = 60  # seconds for which all ranks may stand still
