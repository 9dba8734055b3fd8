"""Defines the formats in which CTAs and ranks exchange data."""
