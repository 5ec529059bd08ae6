"""Pictures and videos of steps, batches and episodes."""
