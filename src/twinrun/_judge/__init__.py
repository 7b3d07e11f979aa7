"""Distances, floors and rulings: arrays in, numbers out."""
