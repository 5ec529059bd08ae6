"""From checked input to stored steps."""
