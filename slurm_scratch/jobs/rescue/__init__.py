"""Saving parked results as their user, and giving them up."""
