"""The work that no hook waits for: deleting, evicting, and finding what ended jobs left."""
