"""Users' data, from files through tokenizers and the token cache to the rows of a batch."""
