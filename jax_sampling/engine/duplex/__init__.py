"""Duplex streams, whose input arrives while they are live."""
