"""Batches data whose lengths are not known ahead. In the order in which an example meets them:

layout         decides who reads what
datasets       the kinds of dataset, each of which can open a shard
reading        reads and measures shards in chunks, in workers
items          what is then known of each example
interleaving   takes turns among a rank's shards, and deals shards to ranks
buffers        fills one buffer after another, in agreement with the other ranks
steps          says how much of a buffer makes whole optimizer steps
batching       has the planner make a buffer's batches
passes         hands those out row by row, and sends examples to the rank that needs them
source         begins, pauses and resumes passes

`checkpoint` is the saved form, and `checks` finds data that is wrongly split.
"""
