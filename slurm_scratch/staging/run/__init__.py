"""`scratch run`: stage in, run a command, and save its results however it ends."""
