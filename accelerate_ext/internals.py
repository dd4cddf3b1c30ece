"""Every use of Accelerate's private names. tests/accelerate/test_internals.py fails when one moves."""
