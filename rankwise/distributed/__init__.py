"""Who this process is in the job, agreement between ranks, and rings."""
