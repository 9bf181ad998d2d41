"""Text corpora, vocabularies, and the reader of all text files."""
