"""Episodes from outside: their fields, their endings, and their way into a buffer."""
