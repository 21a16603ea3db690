//! Vector types, the matrix microkernel and the executor trait.
