"""One run on several processes, under torchrun or on Ray."""
