"""A DEST that is one archive. What a directory would have kept apart goes in NAME.d/ beside it.

packing.py   each node packs all that it holds, through pack.py
joining.py   the packs become one file, which is the one change of an ordinary commit
ours.py      tells the archives that an attempt has made from someone else's
reading.py   reads an archive back, to join rescues or to prove what it holds
"""
