"""Chooses the examples that a `Mix` gives to the planner. Only `source` and `streams` import torch.

A stream can only give its next examples, so `streams` merely says how many of each source go into a buffer.

An epoch of sources that are read by index holds other examples each time, but must have the same number of batches.
So the planner is given slots, whose lengths stay the same, and each epoch's examples are put into slots that are at
least as long.

    quotas    how many examples each source gives to an epoch
    draws     which examples an epoch holds, given how often each has been trained
    slots     the slots' lengths
    filling   which example goes into which slot
    planner   joins these with the planner of plain data
    repeats   plans `Buckets(repeats=...)` in the same way
    progress  what a checkpoint holds
    source    what the loader reads
"""
