"""Pure functions of scores, ranks and relevance."""
