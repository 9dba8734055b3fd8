"""Tool calls: a module for each format, and the parsing and grammars that they share."""
