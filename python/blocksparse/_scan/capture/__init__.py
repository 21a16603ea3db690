"""Runs the first steps of a scan and watches them. What comes out is a `Trace`, and the tensors that go with it."""
