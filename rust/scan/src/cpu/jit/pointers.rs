//! Where the operands of a loop are. Those that move together share a pointer, and differ by a displacement.

use super::function::Function;
use super::isa::{Address, Isa, Word};
use crate::cpu::kernel::{Operand, Space};
use crate::ir::access::Axis;

#[derive(Clone, Copy)]
enum Pointer {
    Register(Word),
    /// In the frame, once the registers have run out.
    Stored(Address),
}

pub struct Pointers {
    /// Each with the first operand that uses it, at whose start it points.
    moving: Vec<(Pointer, usize)>,
    /// For each operand: its pointer and its displacement.
    operands: Vec<(Pointer, isize)>,
    /// For each operand, whether the loop writes to its elements.
    is_written: Vec<bool>,
    element: isize,
}

impl Pointer {
    /// The register that holds it. That may be the temporary one, so it must be used at once.
    fn fetch(self, isa: &mut dyn Isa) -> Word {
        match self {
            Self::Register(word) => word,
            Self::Stored(home) => {
                isa.load_word(Word::TEMPORARY, home);
                Word::TEMPORARY
            }
        }
    }

    fn set(self, isa: &mut dyn Isa, address: Address, per_slot: isize) {
        let word = if let Self::Register(word) = self { word } else { Word::TEMPORARY };
        isa.point(word, address);
        if per_slot != 0 {
            isa.add_multiple(word, Word::SLOT, per_slot);
        }
        if let Self::Stored(home) = self {
            isa.store_word(home, word);
        }
    }
}

impl Pointers {
    /// Emits the code that points at the operands in the current slot.
    pub fn new(
        function: &mut Function,
        operands: &[Operand],
        is_written: Vec<bool>,
        loops: &[&Axis],
    ) -> Self {
        let (element, resources) = (operands[0].dtype.bytes() as isize, function.isa.resources());
        let mut pointers = Self { moving: Vec::new(), operands: Vec::new(), is_written, element };
        let motion =
            |index: usize| loops.iter().map(move |axis| axis.strides[index]).chain([operands[index].step]);
        for (index, operand) in operands.iter().enumerate() {
            let arena = if operand.space == Space::Local { Word::LOCAL } else { Word::SHARED };
            let alike = pointers.moving.iter().filter(|&&(_, leader)| {
                operands[leader].space == operand.space && motion(leader).eq(motion(index))
            });
            let still = motion(index).all(|stride| stride == 0).then_some((Pointer::Register(arena), 0));
            let near =
                (still.into_iter().chain(alike.map(|&(pointer, leader)| (pointer, operands[leader].offset))))
                    .map(|(pointer, origin)| (pointer, (operand.offset - origin) * element))
                    .find(|(_, displacement)| resources.reach.contains(displacement));
            pointers.operands.push(near.unwrap_or_else(|| {
                let pointer = match Word::FIRST_FREE + pointers.moving.len() {
                    free if free < resources.words => Pointer::Register(Word(free)),
                    _ => Pointer::Stored(function.room.take(size_of::<usize>())),
                };
                pointer.set(
                    &mut *function.isa,
                    Address(arena, operand.offset * element),
                    operand.step * element,
                );
                pointers.moving.push((pointer, index));
                (pointer, 0)
            }));
        }
        pointers
    }

    /// Where an element of an operand is now. The answer must be used at once.
    pub fn address(&self, isa: &mut dyn Isa, operand: usize, offset: isize) -> Address {
        let (pointer, displacement) = self.operands[operand];
        Address(pointer.fetch(isa), displacement + offset * self.element)
    }

    /// Where an element of an operand is, if it stays there unchanged for a whole block.
    pub fn steady_address(&self, operand: usize, offset: isize) -> Option<Address> {
        match self.operands[operand] {
            (Pointer::Register(word), displacement) if !self.is_written[operand] => {
                Some(Address(word, displacement + offset * self.element))
            }
            _ => None,
        }
    }

    /// Moves every pointer by the elements that `distance` gives for an operand of it.
    pub fn advance(&self, isa: &mut dyn Isa, distance: impl Fn(usize) -> isize) {
        for &(pointer, leader) in self.moving.iter().filter(|&&(_, leader)| distance(leader) != 0) {
            let moved = Address(pointer.fetch(isa), distance(leader) * self.element);
            pointer.set(isa, moved, 0);
        }
    }
}
