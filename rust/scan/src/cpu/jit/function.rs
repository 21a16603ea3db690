//! The frame of a compiled function: its entry and exit, its loops, and the pointers that they move.

use iced_x86::Code;
use iced_x86::Register::{self, *};

use super::Constant;
use super::assembler::{Address, Assembler, CONSTANTS, Source, emit, frame};
use super::registers::emit_block;
use super::unroll::{Unrolled, unroll};
use crate::cpu::kernel::{Action, Instruction, Space, exact};
use crate::ir::Elementwise;
use crate::ir::access::Axis;

const LOCAL: Register = R15;
const SHARED: Register = R14;
const SLOT: Register = R13;
const REPEATS_LEFT: Register = RCX;
const POINTER_REGISTERS: [Register; 8] = [RDX, RSI, RDI, R8, R9, R10, R11, RBX];
const CALLEE_SAVED: [Register; 6] = [RBX, R12, R13, R14, R15, RBP];
const PAGE: usize = 4096;

/// Where in the code the routine that calls [`exact_lanes`] starts.
pub const EXACT_STUB: usize = 0;

/// Bits 0 to 7 of `request` say which lanes, bits 8 to 15 which map, and bit 16 whether the lanes are doubles.
extern "sysv64" fn exact_lanes(request: u32, vectors: &mut [[u64; 4]; 2]) {
    let map = Elementwise::EXACT
        .into_iter()
        .find(|&map| map as u8 == (request >> 8) as u8)
        .unwrap_or(Elementwise::Copy);
    let [a, b] = vectors;
    let wanted = (0..8).filter(|lane| request >> lane & 1 == 1);
    if request >> 16 == 1 {
        wanted.for_each(|lane| {
            a[lane] = exact(map, f64::from_bits(a[lane]), f64::from_bits(b[lane])).to_bits()
        });
    } else {
        let (a, b): (&mut [f32; 8], &[f32; 8]) = (bytemuck::cast_mut(a), bytemuck::cast_ref(b));
        wanted.for_each(|lane| a[lane] = exact(map, a[lane].into(), b[lane].into()) as f32);
    }
}

/// Calls [`exact_lanes`] with the request in `eax`, and leaves every other register as it was.
fn emit_exact_stub(assembler: &mut Assembler) {
    // The return address and this padding lie between the stack pointer and the frame, and keep it aligned.
    let in_frame = |offset: isize| Address::stack(32 + offset);
    let vectors = (0..16).map(|index| (index, in_frame(frame::SAVED + 32 * index as isize)));
    let integers = POINTER_REGISTERS.into_iter().chain([REPEATS_LEFT]);
    let integers = integers.zip((0..).map(|index| in_frame(frame::SAVED + 16 * 32 + 8 * index).operand()));
    emit!(assembler, Code::Sub_rm64_imm32, RSP, 24);
    vectors.clone().for_each(|(index, address)| assembler.store_whole(address, index));
    integers.clone().for_each(|(register, address)| emit!(assembler, Code::Mov_rm64_r64, address, register));
    emit!(assembler, Code::VEX_Vzeroupper);
    emit!(assembler, Code::Mov_r32_rm32, EDI, EAX);
    emit!(assembler, Code::Lea_r64_m, RSI, in_frame(frame::EXACT).operand());
    emit!(assembler, Code::Mov_r64_imm64, RAX, exact_lanes as *const () as u64);
    emit!(assembler, Code::Call_rm64, RAX);
    vectors.for_each(|(index, address)| assembler.copy(index, Source::Memory(address)));
    integers.for_each(|(register, address)| emit!(assembler, Code::Mov_r64_rm64, register, address));
    emit!(assembler, Code::Add_rm64_imm32, RSP, 24);
    emit!(assembler, Code::Retnq);
}

/// Operands that move together share a pointer, and differ by a displacement.
pub struct Pointers {
    /// For each pointer, the first operand that uses it.
    leaders: Vec<usize>,
    /// For each operand: its pointer, unless it never moves from the start of its arena, and its displacement.
    operands: Vec<(Option<usize>, Address)>,
    /// For each operand, whether the nest writes to its elements.
    is_written: Vec<bool>,
    element: isize,
}

impl Pointers {
    fn new(assembler: &mut Assembler, instruction: &Instruction, loops: &[&Axis]) -> Self {
        let element = instruction.operands[0].dtype.bytes() as isize;
        let is_written = (0..instruction.operands.len()).map(|index| instruction.overwrites(index)).collect();
        let mut pointers = Self { leaders: Vec::new(), operands: Vec::new(), is_written, element };
        let motion = |index: usize| {
            let operand = &instruction.operands[index];
            (
                operand.space,
                loops.iter().map(|axis| axis.strides[index]).chain([operand.step]).collect::<Vec<_>>(),
            )
        };
        for (index, operand) in instruction.operands.iter().enumerate() {
            let arena = if operand.space == Space::Local { LOCAL } else { SHARED };
            let moves = motion(index).1.iter().any(|&stride| stride != 0);
            let known = pointers.leaders.iter().position(|&leader| motion(leader) == motion(index));
            let pointer = known.or(moves.then_some(pointers.leaders.len()));
            if let (Option::None, Some(pointer)) = (known, pointer) {
                pointers.leaders.push(index);
                emit!(assembler, Code::Imul_r64_rm64_imm32, RAX, SLOT, (operand.step * element) as i32);
                emit!(assembler, Code::Add_r64_rm64, RAX, arena);
                match POINTER_REGISTERS.get(pointer) {
                    Some(&register) => emit!(assembler, Code::Mov_r64_rm64, register, RAX),
                    Option::None => emit!(assembler, Code::Mov_rm64_r64, Self::spilled(pointer), RAX),
                }
            }
            pointers.operands.push((pointer, Address(arena, operand.offset * element)));
        }
        pointers
    }

    fn spilled(pointer: usize) -> iced_x86::MemoryOperand {
        assert!(frame::POINTERS + 8 * (pointer as isize) < frame::SPILLS, "a nest has too many operands");
        Address::stack(frame::POINTERS + 8 * pointer as isize).operand()
    }

    /// Where an operand is now. The answer may rest on `rax`, so it must be used at once.
    pub fn address(&self, assembler: &mut Assembler, operand: usize) -> Address {
        let (Some(pointer), Address(_, displacement)) = self.operands[operand] else {
            return self.operands[operand].1;
        };
        let register = POINTER_REGISTERS.get(pointer).copied().unwrap_or_else(|| {
            emit!(assembler, Code::Mov_r64_rm64, RAX, Self::spilled(pointer));
            RAX
        });
        Address(register, displacement)
    }

    /// Where an operand is, if it stays there unchanged for a whole block.
    pub fn steady_address(&self, operand: usize) -> Option<Address> {
        let (pointer, Address(arena, displacement)) = self.operands[operand];
        let register = pointer.map_or(Some(arena), |pointer| POINTER_REGISTERS.get(pointer).copied())?;
        (!self.is_written[operand]).then_some(Address(register, displacement))
    }

    /// Moves every pointer by the elements that `distance` gives for an operand of it.
    fn advance(&self, assembler: &mut Assembler, distance: impl Fn(usize) -> isize) {
        for (pointer, &leader) in self.leaders.iter().enumerate() {
            let bytes = i32::try_from(distance(leader) * self.element).expect("arenas are small enough");
            match POINTER_REGISTERS.get(pointer) {
                _ if bytes == 0 => {}
                Some(&register) => emit!(assembler, Code::Add_rm64_imm32, register, bytes),
                Option::None => emit!(assembler, Code::Add_rm64_imm32, Self::spilled(pointer), bytes),
            }
        }
    }
}

fn emit_nest(assembler: &mut Assembler, instruction: &Instruction) {
    let Action::Nest(nest) = &instruction.action else { unreachable!("only nests are compiled") };
    let Unrolled { outer, before, repeat, body, after, pinned, fills } = unroll(nest, instruction);
    fills.iter().for_each(|fill| emit_nest(assembler, fill));
    let loops: Vec<&Axis> = outer.iter().chain([&repeat]).collect();
    let (pointers, dtype) = (Pointers::new(assembler, instruction, &loops), instruction.operands[0].dtype);
    let counter = |depth: usize| Address::stack(frame::COUNTERS + 8 * depth as isize).operand();

    let mut starts = Vec::new();
    for (depth, axis) in outer.iter().enumerate() {
        emit!(assembler, Code::Mov_r64_imm64, RAX, axis.extent as u64);
        emit!(assembler, Code::Mov_rm64_r64, counter(depth), RAX);
        starts.push(assembler.code.len());
    }
    emit_block(assembler, &pointers, &before, dtype, pinned);
    if repeat.extent > 0 {
        emit!(assembler, Code::Mov_r64_imm64, REPEATS_LEFT, repeat.extent as u64);
        let start = assembler.code.len();
        emit_block(assembler, &pointers, &body, dtype, pinned);
        pointers.advance(assembler, |operand| repeat.strides[operand]);
        emit!(assembler, Code::Dec_rm64, REPEATS_LEFT);
        assembler.branch(Code::Jne_rel32_64, start);
    }
    emit_block(assembler, &pointers, &after, dtype, pinned);
    for (depth, start) in starts.into_iter().enumerate().rev() {
        let (axis, inner) = (loops[depth], loops[depth + 1]);
        pointers.advance(assembler, |operand| {
            axis.strides[operand] - inner.strides[operand] * inner.extent as isize
        });
        emit!(assembler, Code::Dec_rm64, counter(depth));
        assembler.branch(Code::Jne_rel32_64, start);
    }
}

/// The code of a function that runs `nests` in order, where in the code it starts, and the constants that it needs.
/// `None` if its frame could reach past the guard page of a stack.
pub fn assemble(nests: &[Instruction]) -> Option<(Vec<u8>, usize, Vec<Constant>)> {
    let mut assembler = Assembler::new();
    emit_exact_stub(&mut assembler);
    let entry = assembler.code.len();
    CALLEE_SAVED.into_iter().for_each(|register| emit!(assembler, Code::Push_r64, register));
    emit!(assembler, Code::Mov_r64_rm64, RBP, RSP);
    emit!(assembler, Code::And_rm64_imm32, RSP, -32);
    emit!(assembler, Code::Sub_rm64_imm32, RSP, 0);
    let frame_size = assembler.code.len();
    for (register, argument) in [(LOCAL, RDI), (SHARED, RSI), (SLOT, RDX), (CONSTANTS, R9)] {
        emit!(assembler, Code::Mov_r64_rm64, register, argument);
    }
    let [slots_left, direction] =
        [frame::SLOTS_LEFT, frame::DIRECTION].map(|at| Address::stack(at).operand());
    emit!(assembler, Code::Mov_rm64_r64, slots_left, RCX);
    emit!(assembler, Code::Mov_rm64_r64, direction, R8);

    let start = assembler.code.len();
    nests.iter().for_each(|nest| emit_nest(&mut assembler, nest));
    emit!(assembler, Code::Add_r64_rm64, SLOT, direction);
    emit!(assembler, Code::Dec_rm64, slots_left);
    assembler.branch(Code::Jne_rel32_64, start);

    emit!(assembler, Code::Mov_r64_rm64, RSP, RBP);
    CALLEE_SAVED.into_iter().rev().for_each(|register| emit!(assembler, Code::Pop_r64, register));
    emit!(assembler, Code::VEX_Vzeroupper);
    emit!(assembler, Code::Retnq);
    let frame_bytes = frame::SPILLS as usize + 32 * assembler.spills;
    assembler.patch(frame_size, frame_bytes);
    (frame_bytes + 128 <= PAGE).then_some((assembler.code, entry, assembler.constants))
}
