//! What is true of a program on any machine: what leaves the loop, which rows never meet, and what fuses.

pub mod blocks;
pub mod fuse;
pub mod hoist;
pub mod instruction;
pub mod linear;
pub mod pieces;
pub mod rows;
pub mod stage;
pub mod tail;
