"""Splitting the user's pipeline, seeding it, decoding, and building clips."""
