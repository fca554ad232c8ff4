"""Record-to-text templates and the Python face of the tokenizer."""
