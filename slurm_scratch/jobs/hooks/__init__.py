"""What runs as a job starts and ends. Each import here costs every job."""
