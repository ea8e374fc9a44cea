"""`redkey explain`: one sentence as BERT, GPT and T5 train on it."""
