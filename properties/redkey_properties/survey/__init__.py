"""`redkey survey`: a tiny model of every text architecture in transformers, checked."""
