"""`scratch install` and `resources`: a node's files, and what is left for the admin to do."""
