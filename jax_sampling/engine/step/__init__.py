"""What follows the schedule in a step: its launch on the device, and its finish on the host."""
