"""Models in the layout of Hugging Face's Transformers, read and written without that library."""
