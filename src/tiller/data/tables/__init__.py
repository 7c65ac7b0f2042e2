"""From the chunks of any table to episodes: which column is what, its cells, and the order of its rows."""
