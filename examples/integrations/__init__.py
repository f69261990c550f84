"""This library behind other stacks' own interfaces, one file for each. See docs/adopting.md."""
