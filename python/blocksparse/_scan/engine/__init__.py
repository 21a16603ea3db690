"""The native back end: decides that a step can be replayed, finds its programs, and runs them under autograd."""
