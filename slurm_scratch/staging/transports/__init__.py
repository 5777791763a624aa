"""Ways to carry batches of data to a sink on each of a job's nodes."""
