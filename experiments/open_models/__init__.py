"""Reads and writes models in the layout of Hugging Face's Transformers, without that library.

What differs from one family of models to the next is in `rebec.experiments.families`.
"""
