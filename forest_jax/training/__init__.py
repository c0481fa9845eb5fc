"""Distils a target into a block drafter."""
