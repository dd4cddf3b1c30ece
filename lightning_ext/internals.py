"""Every use of Lightning's private names. tests/lightning/test_internals.py fails when one moves."""
