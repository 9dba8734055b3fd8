"""Probes and tunings for people to read: tables for the terminal, and the HTML page."""
