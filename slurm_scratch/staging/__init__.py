"""What a user does inside a job: move data to and from its nodes."""
