"""From a regex or a schema to a deterministic automaton over bytes. Nothing here knows of tokens."""
