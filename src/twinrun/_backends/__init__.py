"""Sides for each framework. Only these packages import one, and only when it is used."""
