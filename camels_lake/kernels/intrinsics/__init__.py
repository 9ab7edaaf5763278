"""CPU instructions that Numba has no functions for, written with its low-level extension API.

Calling an intrinsic's Python function is Numba's job: it passes the argument types, and gets back a
signature and a function `generate` that emits the LLVM code. A docstring describes the call as a
kernel makes it, which is without the first parameter.
"""
