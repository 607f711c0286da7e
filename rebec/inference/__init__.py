"""Using a trained model: generating text, scoring it, and classifying it."""
