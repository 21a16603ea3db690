//! The outline of a compiled function: its entry and exit, and its loops.

use rustc_hash::FxHashMap;

use super::frame::{Room, field, patch_lanes};
use super::isa::{Address, Isa, Jump, Vectors, Word};
use super::join::Joined;
use super::pointers::Pointers;
use super::registers::emit_block;
use super::unroll::{Unrolled, unroll};
use crate::cpu::Target;
use crate::cpu::kernel::Line;
use crate::cpu::kernel::{Bounds, Instruction, Space};
use crate::ir::DType;
use crate::ir::access::Axis;

pub struct Function {
    pub isa: Box<dyn Isa>,
    pub room: Room,
    /// Each has one number in every lane.
    pub constants: Vec<Line>,
    numbers: FxHashMap<Line, usize>,
    /// The calls of the routine that leads to [`patch_lanes`].
    pub calls: Vec<Jump>,
    /// The vector registers that the routine must save: how many, and how many bytes of each.
    pub saved: (usize, usize),
}

/// A stretch of a step. Values pass from one to the next through memory.
enum Piece {
    Loops(Instruction, Unrolled),
    Joined(Joined),
}

fn add_pieces(
    pieces: &mut Vec<Piece>,
    instruction: &Instruction,
    target: Target,
    isa: &dyn Isa,
    slots: usize,
) {
    let nest = unroll(instruction, target, &isa.resources());
    nest.fills.iter().for_each(|fill| add_pieces(pieces, fill, target, isa, slots));
    match pieces.last_mut() {
        Some(Piece::Joined(joined)) if joined.has_room_for(&nest) => joined.add(&nest, &instruction.operands),
        _ if nest.is_small => {
            let mut joined = Joined::new(nest.vectors, slots);
            joined.add(&nest, &instruction.operands);
            pieces.push(Piece::Joined(joined));
        }
        _ => pieces.push(Piece::Loops(instruction.clone(), nest)),
    }
}

impl Function {
    pub fn constant(&mut self, dtype: DType, bits: u64) -> Address {
        let line = Line([if dtype == DType::F32 { bits << 32 | bits } else { bits }; 8]);
        let number = *self.numbers.entry(line).or_insert_with(|| {
            self.constants.push(line);
            self.constants.len() - 1
        });
        Address(Word::CONSTANTS, (number * size_of::<Line>()) as isize)
    }

    pub fn here(&self) -> usize {
        self.isa.code().len()
    }

    /// Runs `body` as often as [`Word::TURNS`] says, which is at least once.
    fn inner_loop(&mut self, body: impl FnOnce(&mut Self)) {
        let start = self.here();
        body(self);
        let jump = self.isa.count_down(Word::TURNS);
        self.isa.link(jump, start);
    }

    /// The same for [`Word::TEMPORARY`] and a body with loops of its own, so the count is kept in the frame.
    fn outer_loop(&mut self, body: impl FnOnce(&mut Self)) {
        let (start, counter) = (self.here(), self.room.take(size_of::<usize>()));
        self.isa.store_word(counter, Word::TEMPORARY);
        body(self);
        self.isa.load_word(Word::TEMPORARY, counter);
        let jump = self.isa.count_down(Word::TEMPORARY);
        self.isa.link(jump, start);
    }

    /// `loops` ends with the repeated axis. They leave the pointers one turn past the end of the first.
    fn emit_loops(&mut self, pointers: &Pointers, nest: &Unrolled, loops: &[&Axis]) {
        if let [axis, inner, ..] = loops {
            self.isa.set(Word::TEMPORARY, axis.extent as isize);
            return self.outer_loop(|function| {
                function.emit_loops(pointers, nest, &loops[1..]);
                let distance = |at: usize| axis.strides[at] - inner.strides[at] * inner.extent as isize;
                pointers.advance(&mut *function.isa, distance);
            });
        }
        emit_block(self, pointers, &nest.before, nest.vectors, nest.pinned);
        if nest.repeat.extent > 0 {
            self.isa.set(Word::TURNS, nest.repeat.extent as isize);
            self.inner_loop(|function| {
                emit_block(function, pointers, &nest.body, nest.vectors, nest.pinned);
                pointers.advance(&mut *function.isa, |operand| nest.repeat.strides[operand]);
            });
        }
        emit_block(self, pointers, &nest.after, nest.vectors, nest.pinned);
    }

    fn stream_pointers(&mut self, joined: &Joined) -> Pointers {
        let is_written = joined.streams.iter().map(|stream| stream.space == Space::Local).collect();
        Pointers::new(self, &joined.streams, is_written, &[])
    }

    fn emit_piece(&mut self, piece: &Piece) {
        let used = self.room.used;
        match piece {
            Piece::Loops(instruction, nest) => {
                let loops: Vec<&Axis> = nest.outer.iter().chain([&nest.repeat]).collect();
                let is_written =
                    (0..instruction.operands.len()).map(|at| instruction.overwrites(at)).collect();
                let pointers = Pointers::new(self, &instruction.operands, is_written, &loops);
                self.emit_loops(&pointers, nest, &loops);
            }
            Piece::Joined(joined) => {
                let pointers = self.stream_pointers(joined);
                emit_block(self, &pointers, &joined.steps, joined.vectors, 0);
            }
        }
        self.room.used = used;
    }

    /// The loop over the slots for a step that is one block, with its carries in registers.
    fn emit_small_steps(&mut self, joined: &mut Joined, direction: isize) {
        let (first, pinned) = joined.pin_carries(direction, self.isa.resources().vector_registers / 2);
        let pointers = self.stream_pointers(joined);
        emit_block(self, &pointers, &first, joined.vectors, pinned);
        self.isa.load_word(Word::TURNS, field!(slots));
        self.inner_loop(|function| {
            emit_block(function, &pointers, &joined.steps, joined.vectors, pinned);
            pointers.advance(&mut *function.isa, |stream| direction * joined.streams[stream].step);
        });
    }

    /// The routine that calls [`patch_lanes`], and leaves every register as it was.
    fn emit_routine(&mut self) {
        let (start, (count, bytes)) = (self.here(), self.saved);
        self.calls.drain(..).for_each(|call| self.isa.link(call, start));
        self.room.used = self.room.most;
        let words = (1..self.isa.resources().words).map(|at| (Word(at), self.room.take(size_of::<usize>())));
        let words: Vec<(Word, Address)> = words.collect();
        let vectors: Vec<(usize, Address)> = (0..count).map(|at| (at, self.room.take(bytes))).collect();
        let (isa, whole) = (&mut self.isa, Vectors { dtype: DType::F64, bytes });
        isa.use_vectors(whole);
        words.iter().for_each(|&(word, home)| isa.store_word(home, word));
        vectors.iter().for_each(|&(register, home)| isa.store(home, register, 1, whole.lanes()));
        isa.call_rust(patch_lanes as *const () as usize);
        words.iter().for_each(|&(word, home)| isa.load_word(word, home));
        vectors.iter().for_each(|&(register, home)| isa.load(register, home, 1, whole.lanes()));
        isa.end_routine();
    }

    /// A function that runs `nests` in order, for each of the slots that its frame names.
    pub fn new(isa: Box<dyn Isa>, target: Target, nests: &[Instruction], bounds: Bounds) -> Self {
        let mut pieces = Vec::new();
        nests.iter().for_each(|nest| add_pieces(&mut pieces, nest, target, &*isa, bounds.slots));
        let (constants, numbers, calls, saved) = Default::default();
        let mut function = Self { isa, room: Room::new(), constants, numbers, calls, saved };
        function.isa.enter();
        function.isa.load_word(Word::LOCAL, field!(local));
        function.isa.load_word(Word::SHARED, field!(shared));
        function.isa.load_word(Word::CONSTANTS, field!(constants));
        function.isa.load_word(Word::SLOT, field!(first_slot));
        let direction = if bounds.descending { -1 } else { 1 };
        if let [Piece::Joined(joined)] = &mut pieces[..] {
            function.emit_small_steps(joined, direction);
        } else {
            function.isa.load_word(Word::TEMPORARY, field!(slots));
            function.outer_loop(|function| {
                pieces.iter().for_each(|piece| function.emit_piece(piece));
                function.isa.point(Word::SLOT, Address(Word::SLOT, direction));
            });
        }
        function.isa.leave();
        if !function.calls.is_empty() {
            function.emit_routine();
        }
        function
    }
}
