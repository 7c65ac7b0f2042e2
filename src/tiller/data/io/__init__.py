"""Reading and writing logs. This file imports nothing, so that Arrow is loaded only when a table is read."""
