"""A policy as source code for a controller: C, or Structured Text."""
