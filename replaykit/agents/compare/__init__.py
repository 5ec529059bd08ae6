"""Several runs side by side, as a table and a chart."""
