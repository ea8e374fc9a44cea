"""What BERT, GPT and T5 claim to do, and the types that describe a check of those claims."""
