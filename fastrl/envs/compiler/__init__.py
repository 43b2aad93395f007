"""Turns a `CompiledEnv` into one function that steps a batch.

`driver` says in plain Python what happens to one row of the batch, and `rows` lays that row out in memory. `objects`
lets the driver's `self` and the env's `self` be views of this memory, in numba and in Python alike. `translate` hands
the methods and their helpers to numba, `adapt` adjusts them on the way, `program` compiles and caches the result, and
`faults` explains what went wrong.
"""
