"""One process on each of a job's nodes, and the calls that the user's command makes to it."""
