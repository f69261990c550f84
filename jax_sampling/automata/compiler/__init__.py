"""From controllers and a tokenizer to the arrays of `GrammarTables`. This loads llguidance."""
