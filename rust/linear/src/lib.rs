//! Products with block-sparse weights, forward and backward.
