"""`scratch status`: what a node holds, and what became of a job's results."""
