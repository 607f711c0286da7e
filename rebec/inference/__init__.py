"""Using a trained model: its logits, sampling from them, and generating text."""
