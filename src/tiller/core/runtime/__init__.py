"""The state of the process: devices, threads, random generators, signals and modes."""
