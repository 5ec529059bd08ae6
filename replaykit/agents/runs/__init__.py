"""What a run leaves on disk, and how several runs are compared."""
