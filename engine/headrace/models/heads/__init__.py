"""Draft heads, which guess later tokens from a model's own hidden states: MTP, EAGLE-3 and Medusa."""
