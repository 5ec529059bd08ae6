"""A store whose log and rows are mapped files, which one process writes and others follow."""
