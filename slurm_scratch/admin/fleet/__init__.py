"""`--fleet`: each node writes a report on shared storage, and root reads them all on a login host."""
