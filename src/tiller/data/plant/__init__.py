"""From a plant's export and a task to episodes. This file imports nothing, so that Arrow is loaded late."""
