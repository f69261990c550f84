"""The CPU's back end. README.md in this folder has what XLA needs to be quick here."""
