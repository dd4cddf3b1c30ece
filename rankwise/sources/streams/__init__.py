"""Loaders for data whose lengths are not known ahead."""
