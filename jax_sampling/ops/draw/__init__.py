"""What a draw is, whichever back end runs it: truncations, noise, the race, statuses and logprobs."""
