"""Policies for a single agent."""
