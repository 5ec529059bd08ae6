"""Reading: given ids, gather their small values and decode their frames into a batch."""
