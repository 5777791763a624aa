"""tar and zip, unpacked as they are read."""
