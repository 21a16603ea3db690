//! Block-sparse attention, forward and backward.
