"""The properties of encoders, decoders and encoder-decoders: a file for each topic of claims."""
