"""Listing, reading and writing trees on one node."""
