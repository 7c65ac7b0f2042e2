"""A first task file, drafted from a log. This file imports nothing, so that Arrow is loaded late."""
