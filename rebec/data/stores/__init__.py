"""How tokens lie on disk, in the token cache and in a prepared corpus: chunks, and the indexes that list them."""
