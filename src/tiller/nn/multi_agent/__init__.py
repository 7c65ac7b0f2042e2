"""Policies and critics for a team."""
