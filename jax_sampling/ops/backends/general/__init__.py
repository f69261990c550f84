"""The general route: whole rows, edited, truncated and raced. Back ends leave to it what they like."""
