"""A small lab: a base class, mix-ins, a scaling ladder and a fiddler."""
