"""Starting the processes of a data-parallel run, and what they exchange."""
