"""Annotated photos: format readers, validation, vocabulary, splits and the generated demo."""
