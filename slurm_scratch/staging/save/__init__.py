"""Saves a PATH in scratch to its DEST. docs/saves.md states the rule, and the six invariants that keep it.

`caller.py` leads a save, and calls `node.py` on each node. One save goes through these steps:

    claim.py     before COMMAND: take over DEST from earlier attempts; resume.py then brings DEST back
    cut.py       find a state that PATH really had, with listing.py, watch.py, pins.py and pause.py
    index.py     compare that with what the node has saved, which gives the node's changes
    review.py    compare the changes with DEST, and names.py with those of the other nodes
    upload.py    write them into a tree beside DEST's own, and the list of them, a part, last
    plan.py      turn all parts into ordered steps
    commit.py    store the steps in DEST; from then on, whoever comes next can finish the save
    apply.py     carry out the steps; copies.py keeps what they displace
    report.py    tell the user, and decide whether that was a success

passes.py repeats this for --every, and stage_out.py does it once. For an archive, archives/ takes the place
of the review and the upload. A node that has lost its caller uploads its part through rescue.py, and the last
node commits them all. formats.py has all that is stored, and legacy.py reads what earlier releases stored.
"""
