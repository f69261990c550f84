"""What callers get: text, logprobs and statistics, and their delivery."""
