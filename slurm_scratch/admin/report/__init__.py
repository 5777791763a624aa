"""`scratch report`: who uses scratch."""
