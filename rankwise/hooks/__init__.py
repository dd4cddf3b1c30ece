"""What sees a training loop at work where no framework reports it: optimizer steps, and updates of metrics."""
