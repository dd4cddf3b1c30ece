"""The position in the data, the tracker of what is trained, and the saved format."""
