"""`scratch sync`: gives every node what the others have made, changed or removed in a PATH.

node.py      each node compares PATH with its base (save/synced.py), which gives its bids
plan.py      the bids become orders, or a conflict
caller.py    the relay carries the files, which take their names only once all nodes have them all
"""
