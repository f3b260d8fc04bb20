"""What changes a sequence's logits. Each is a function of its tokens, so beams and drafts need no special case."""
