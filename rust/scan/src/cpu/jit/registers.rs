//! Emits a block, choosing registers as it goes: when none is free, the value needed latest gives up its own.

use iced_x86::{Code, Register};

use super::assembler::{Address, Assembler, Source, VALUE_REGISTERS, emit, emit_from, frame, ymm};
use super::block::{Lanes, Step, ValueId};
use super::function::{EXACT_STUB, Pointers};
use crate::cpu::kernel::maths::Primitive;
use crate::ir::{DType, Elementwise};

struct Emitter<'a> {
    assembler: &'a mut Assembler,
    pointers: &'a Pointers,
    dtype: DType,
    /// Registers below this are not handed out.
    pinned: usize,
    /// For each value, the steps that still need it, soonest last.
    uses: Vec<Vec<usize>>,
    register_of: Vec<Option<usize>>,
    /// Where in memory a value can be read from, if anywhere.
    home_of: Vec<Option<Address>>,
    holder: [Option<ValueId>; VALUE_REGISTERS],
    /// The registers that the current step works with.
    locked: [bool; VALUE_REGISTERS],
    free_spills: Vec<Address>,
    spills: usize,
    at: usize,
}

/// The steps that need each value, leaving out the steps whose results nothing needs.
fn find_uses(steps: &[Step]) -> Vec<Vec<usize>> {
    let mut uses = vec![Vec::new(); steps.len()];
    for (at, step) in steps.iter().enumerate().rev() {
        if is_effect(step) || !uses[at].is_empty() {
            for argument in step.arguments() {
                if uses[argument].last() != Some(&at) {
                    uses[argument].push(at);
                }
            }
        }
    }
    uses
}

fn is_effect(step: &Step) -> bool {
    matches!(step, Step::Store(..) | Step::Pin(..))
}

impl Emitter<'_> {
    fn by_width(&self, single: Code, double: Code) -> Code {
        if self.dtype == DType::F32 { single } else { double }
    }

    fn allocate(&mut self) -> usize {
        let next_use = |register: usize| {
            self.holder[register].map_or(usize::MAX, |value| {
                let distance = self.uses[value].last().map_or(0, |&next| next - self.at);
                // A value that is already in memory costs only a load to bring back.
                if self.home_of[value].is_some() { 4 * distance } else { distance }
            })
        };
        let unlocked = (self.pinned..VALUE_REGISTERS).rev().filter(|&register| !self.locked[register]);
        let register =
            unlocked.max_by_key(|&register| next_use(register)).expect("a step needs four at most");
        if let Some(evicted) = self.holder[register].take() {
            self.register_of[evicted] = None;
            if self.home_of[evicted].is_none() {
                let slot = self.free_spills.pop().unwrap_or_else(|| {
                    self.spills += 1;
                    Address::stack(frame::SPILLS + 32 * (self.spills as isize - 1))
                });
                self.assembler.store_whole(slot, register);
                self.home_of[evicted] = Some(slot);
            }
        }
        self.locked[register] = true;
        register
    }

    fn assign(&mut self, value: ValueId, register: usize) {
        if let Some(overwritten) = self.holder[register].replace(value) {
            self.register_of[overwritten] = None;
        }
        self.register_of[value] = Some(register);
    }

    fn source(&mut self, value: ValueId) -> Source {
        match self.register_of[value] {
            Some(register) => {
                self.locked[register] = true;
                Source::Register(register)
            }
            None => Source::Memory(self.home_of[value].expect("a value is in a register or in memory")),
        }
    }

    fn register(&mut self, value: ValueId) -> usize {
        let source = self.source(value);
        if let Source::Register(register) = source {
            return register;
        }
        let register = self.allocate();
        self.assembler.copy(register, source);
        self.assign(value, register);
        register
    }

    /// The register of `value`, if this is its last use.
    fn released(&self, value: ValueId) -> Option<usize> {
        self.register_of[value].filter(|_| self.uses[value] == [self.at])
    }

    /// A register for the result. A pinned one is preferred, so that a running fold stays where it is.
    fn destination(&mut self, arguments: &[ValueId]) -> usize {
        let released = arguments.iter().filter_map(|&argument| self.released(argument)).min();
        released.unwrap_or_else(|| self.allocate())
    }

    fn multiply_add(&mut self, [a, b, c]: [ValueId; 3]) -> usize {
        if let Some(total) = self.released(c) {
            self.locked[total] = true;
            let (a, b) = if self.register_of[a].is_none() { (b, a) } else { (a, b) };
            let (a, b) = (self.register(a), self.source(b));
            let code =
                self.by_width(Code::VEX_Vfmadd231ps_ymm_ymm_ymmm256, Code::VEX_Vfmadd231pd_ymm_ymm_ymmm256);
            emit_from!(self.assembler, code, [ymm(total), ymm(a)], b);
            return total;
        }
        let keep_a =
            self.released(a).is_none() && (self.released(b).is_some() || self.register_of[b].is_none());
        let (a, b) = if keep_a { (b, a) } else { (a, b) };
        let (kept, start, addend) = (self.register(b), self.source(a), self.source(c));
        let result = self.destination(&[a]);
        self.assembler.copy(result, start);
        let code =
            self.by_width(Code::VEX_Vfmadd213ps_ymm_ymm_ymmm256, Code::VEX_Vfmadd213pd_ymm_ymm_ymmm256);
        emit_from!(self.assembler, code, [ymm(result), ymm(kept)], addend);
        result
    }

    fn exact(&mut self, map: Elementwise, arguments: [ValueId; 3], lanes: usize) -> usize {
        let registers = arguments.map(|argument| self.register(argument));
        let result = self.allocate();
        let code = self.by_width(Code::VEX_Vmovmskps_r32_ymm, Code::VEX_Vmovmskpd_r32_ymm);
        emit!(self.assembler, code, Register::EAX, ymm(registers[2]));
        emit!(self.assembler, Code::And_rm32_imm32, Register::EAX, (1u32 << lanes) - 1);
        self.assembler.branch(Code::Je_rel32_64, 0);
        let skipped_from = self.assembler.code.len();
        self.assembler.store_whole(Address::stack(frame::EXACT), registers[0]);
        self.assembler.store_whole(Address::stack(frame::EXACT + 32), registers[1]);
        let request = u32::from(self.dtype == DType::F64) << 16 | (map as u32) << 8;
        emit!(self.assembler, Code::Or_rm32_imm32, Register::EAX, request);
        self.assembler.branch(Code::Call_rel32_64, EXACT_STUB);
        self.assembler.copy(result, Source::Memory(Address::stack(frame::EXACT)));
        self.assembler.patch(skipped_from, self.assembler.code.len() - skipped_from);
        result
    }

    /// The instruction for single and for double floats, and its immediate operand.
    fn encoding(&self, primitive: Primitive) -> (Code, Option<u32>) {
        use Code::*;
        let compare =
            |predicate| (VEX_Vcmpps_ymm_ymm_ymmm256_imm8, VEX_Vcmppd_ymm_ymm_ymmm256_imm8, Some(predicate));
        let round =
            |mode: u32| (VEX_Vroundps_ymm_ymmm256_imm8, VEX_Vroundpd_ymm_ymmm256_imm8, Some(8 | mode));
        let (single, double, immediate) = match primitive {
            Primitive::Add => (VEX_Vaddps_ymm_ymm_ymmm256, VEX_Vaddpd_ymm_ymm_ymmm256, None),
            Primitive::Sub => (VEX_Vsubps_ymm_ymm_ymmm256, VEX_Vsubpd_ymm_ymm_ymmm256, None),
            Primitive::Mul => (VEX_Vmulps_ymm_ymm_ymmm256, VEX_Vmulpd_ymm_ymm_ymmm256, None),
            Primitive::Div => (VEX_Vdivps_ymm_ymm_ymmm256, VEX_Vdivpd_ymm_ymm_ymmm256, None),
            Primitive::Min => (VEX_Vminps_ymm_ymm_ymmm256, VEX_Vminpd_ymm_ymm_ymmm256, None),
            Primitive::Max => (VEX_Vmaxps_ymm_ymm_ymmm256, VEX_Vmaxpd_ymm_ymm_ymmm256, None),
            Primitive::And => (VEX_Vandps_ymm_ymm_ymmm256, VEX_Vandpd_ymm_ymm_ymmm256, None),
            Primitive::Or => (VEX_Vorps_ymm_ymm_ymmm256, VEX_Vorpd_ymm_ymm_ymmm256, None),
            Primitive::Xor => (VEX_Vxorps_ymm_ymm_ymmm256, VEX_Vxorpd_ymm_ymm_ymmm256, None),
            Primitive::AddBits => (VEX_Vpaddd_ymm_ymm_ymmm256, VEX_Vpaddq_ymm_ymm_ymmm256, None),
            Primitive::SubBits => (VEX_Vpsubd_ymm_ymm_ymmm256, VEX_Vpsubq_ymm_ymm_ymmm256, None),
            Primitive::Sqrt => (VEX_Vsqrtps_ymm_ymmm256, VEX_Vsqrtpd_ymm_ymmm256, None),
            Primitive::Blend => (VEX_Vblendvps_ymm_ymm_ymmm256_ymm, VEX_Vblendvpd_ymm_ymm_ymmm256_ymm, None),
            Primitive::ShiftLeft(by) => (VEX_Vpslld_ymm_ymm_imm8, VEX_Vpsllq_ymm_ymm_imm8, Some(by.into())),
            Primitive::ShiftRight(by) => (VEX_Vpsrld_ymm_ymm_imm8, VEX_Vpsrlq_ymm_ymm_imm8, Some(by.into())),
            Primitive::Eq => compare(0),
            Primitive::Lt => compare(1),
            Primitive::Le => compare(2),
            Primitive::IsNan => compare(3),
            Primitive::Ne => compare(4),
            Primitive::Round => round(0),
            Primitive::Floor => round(1),
            Primitive::Ceil => round(2),
            Primitive::Trunc => round(3),
            Primitive::MulAdd | Primitive::Exact(_) => unreachable!("these take several instructions"),
        };
        (self.by_width(single, double), immediate)
    }

    fn apply(&mut self, primitive: Primitive, arguments @ [a, b, c]: [ValueId; 3], lanes: usize) -> usize {
        use Primitive::*;
        match primitive {
            MulAdd => return self.multiply_add(arguments),
            Exact(map) => return self.exact(map, arguments, lanes),
            _ => {}
        }
        let (code, immediate) = self.encoding(primitive);
        if primitive == Blend {
            let (mask, otherwise, masked) = (self.register(a), self.register(c), self.source(b));
            let result = self.destination(&arguments);
            emit_from!(self.assembler, code, [ymm(result), ymm(otherwise)], masked, ymm(mask));
            return result;
        }
        let commutes = matches!(primitive, Add | Mul | And | Or | Xor | AddBits | Eq | Ne);
        let (a, b) = if commutes && self.register_of[a].is_none() { (b, a) } else { (a, b) };
        let (first, second) = (ymm(self.register(a)), self.source(b));
        let result = self.destination(&arguments);
        let is_unary =
            matches!(primitive, Sqrt | Round | Floor | Ceil | Trunc | ShiftLeft(_) | ShiftRight(_));
        match (is_unary, immediate) {
            (true, None) => emit!(self.assembler, code, ymm(result), first),
            (true, Some(immediate)) => emit!(self.assembler, code, ymm(result), first, immediate),
            (false, None) => emit_from!(self.assembler, code, [ymm(result), first], second),
            (false, Some(immediate)) => {
                emit_from!(self.assembler, code, [ymm(result), first], second, immediate)
            }
        }
        result
    }

    fn address(&mut self, lanes: &Lanes) -> Address {
        self.pointers.address(self.assembler, lanes.operand).plus(lanes.offset * self.dtype.bytes() as isize)
    }

    /// Returns the register of the result, if it has one.
    fn step(&mut self, step: Step) -> Option<usize> {
        match step {
            Step::Constant(bits) => self.home_of[self.at] = Some(self.assembler.constant(self.dtype, bits)),
            Step::Pinned(register) => return Some(register),
            Step::Apply(primitive, arguments, lanes) => return Some(self.apply(primitive, arguments, lanes)),
            Step::Load(from) => {
                if from.stride == 1 && from.lanes == self.dtype.lanes() {
                    let steady = self.pointers.steady_address(from.operand);
                    self.home_of[self.at] =
                        steady.map(|start| start.plus(from.offset * self.dtype.bytes() as isize));
                }
                if self.home_of[self.at].is_some() && self.uses[self.at].len() == 1 {
                    // Its one user takes it straight from memory.
                    return None;
                }
                let (result, address) = (self.allocate(), self.address(&from));
                self.assembler.load(self.dtype, result, address, from.stride, from.lanes);
                return Some(result);
            }
            Step::Splice(first, rest, lanes) => {
                let (head, tail, result) =
                    (self.register(first), self.source(rest), self.destination(&[first]));
                let from_tail = 0xff << (lanes * self.dtype.bytes() / 4) & 0xffu32;
                emit_from!(
                    self.assembler,
                    Code::VEX_Vblendps_ymm_ymm_ymmm256_imm8,
                    [ymm(result), ymm(head)],
                    tail,
                    from_tail
                );
                return Some(result);
            }
            Step::Swap(value, bytes) => {
                let (from, result) = (ymm(self.register(value)), self.destination(&[value]));
                match bytes {
                    16 => emit!(
                        self.assembler,
                        Code::VEX_Vperm2f128_ymm_ymm_ymmm256_imm8,
                        ymm(result),
                        from,
                        from,
                        1
                    ),
                    8 => emit!(
                        self.assembler,
                        Code::VEX_Vpshufd_ymm_ymmm256_imm8,
                        ymm(result),
                        from,
                        0b01_00_11_10
                    ),
                    _ => emit!(
                        self.assembler,
                        Code::VEX_Vpshufd_ymm_ymmm256_imm8,
                        ymm(result),
                        from,
                        0b10_11_00_01
                    ),
                }
                return Some(result);
            }
            Step::Store(to, value) => {
                let (from, address) = (self.register(value), self.address(&to));
                self.assembler.store(self.dtype, address, from, to.stride, to.lanes);
            }
            Step::Pin(register, value) => {
                let source = self.source(value);
                self.assembler.copy(register, source);
            }
        }
        None
    }

    fn retire(&mut self, value: ValueId) {
        self.uses[value].pop_if(|next| *next == self.at);
        if self.uses[value].is_empty() {
            if let Some(register) = self.register_of[value].take() {
                self.holder[register] = None;
            }
            self.free_spills.extend(self.home_of[value].take().filter(|home| home.0 == Register::RSP));
        }
    }
}

pub fn emit_block(
    assembler: &mut Assembler,
    pointers: &Pointers,
    steps: &[Step],
    dtype: DType,
    pinned: usize,
) {
    let mut emitter = Emitter {
        assembler,
        pointers,
        dtype,
        pinned,
        uses: find_uses(steps),
        register_of: vec![None; steps.len()],
        home_of: vec![None; steps.len()],
        holder: [None; VALUE_REGISTERS],
        locked: [false; VALUE_REGISTERS],
        free_spills: Vec::new(),
        spills: 0,
        at: 0,
    };
    for (at, step) in steps.iter().enumerate() {
        if emitter.uses[at].is_empty() && !is_effect(step) {
            continue;
        }
        (emitter.at, emitter.locked) = (at, [false; VALUE_REGISTERS]);
        for argument in step.arguments() {
            emitter.source(argument);
        }
        if let Some(register) = emitter.step(*step) {
            emitter.assign(at, register);
        }
        step.arguments().into_iter().for_each(|argument| emitter.retire(argument));
    }
    emitter.assembler.spills = emitter.assembler.spills.max(emitter.spills);
}
