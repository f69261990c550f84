"""From a JSON Schema that the host has vetted to a regular language, laid out as the host lays it out."""
