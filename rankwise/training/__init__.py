"""What a training loop needs beside batches: loss weights, metrics and predictions."""
