"""`scratch check`: a node's faults and metrics."""
