"""The machinery of one process: threads, memory, compiling, devices and HTTP."""
