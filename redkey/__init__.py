"""The conformance suite and property lab for BERT, GPT and T5 implementations."""
