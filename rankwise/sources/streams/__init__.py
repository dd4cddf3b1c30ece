"""Batches data whose lengths are not known ahead. In the order in which an example meets them:

layout         decides who reads what
datasets       the kinds of dataset, each of which can open a shard
reading        reads and measures shards in chunks, in workers
items          what is then known of each example
interleaving   takes turns among a rank's shards, and deals shards to ranks
mixing         chooses how much of each dataset comes next
buffers        fills one buffer after another, in agreement with the other ranks
remainders     holds over what a group has too little of for a batch
batching       has the planner make a buffer's batches, with `accumulation` and `shapes` settled for the whole run
passes         hands those out row by row, and sends examples to the rank that needs them
source         begins, pauses and resumes passes, and has the batches collated

`checkpoint` is the saved form, `exchange` talks to other ranks, and `checks` finds data that is wrongly split.
"""
