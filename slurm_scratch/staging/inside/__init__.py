"""What a user can do with a job from the login host: `ls`, `tail` and `save`."""
