"""What stage-in can read: a tree on disk, an archive, or S3."""
