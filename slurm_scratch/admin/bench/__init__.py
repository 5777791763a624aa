"""`scratch bench`: how fast the nodes' disks are."""
