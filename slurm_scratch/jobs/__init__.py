"""What root does on a node for each job: hooks, records, trash, sweep, rescue and quotas."""
