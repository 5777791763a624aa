"""What root does at boot: choose the disks, build the array and mount it."""
