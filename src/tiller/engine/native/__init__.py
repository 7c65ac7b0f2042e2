"""Compiles a recording to C: lowering, passes, planning, code generation, and the runtime that calls the result."""
