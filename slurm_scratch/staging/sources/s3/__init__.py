"""Objects in S3. Only this folder needs the s3 extra."""
