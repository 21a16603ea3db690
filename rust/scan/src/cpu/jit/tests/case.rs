//! Builds nests by hand, and runs them on each target.

use bytemuck::{cast_slice, cast_slice_mut};

use crate::cpu::Target;
use crate::cpu::kernel::{
    Action, Bounds, Instruction, Memory, Nest, Operand, Packing, Scratch, Space, Store, Term,
};
use crate::cpu::sequence::Sequence;
use crate::error::Result;
use crate::ir::access::reach;
use crate::ir::{DType, Elementwise, Reduction};

/// Some nests, and the arena that they work in.
pub struct Case {
    pub dtype: DType,
    /// The bits of each element.
    pub arena: Vec<u64>,
    pub nests: Vec<Instruction>,
    pub slots: usize,
    pub descending: bool,
}

impl Case {
    pub fn new(dtype: DType) -> Self {
        Self { dtype, arena: Vec::new(), nests: Vec::new(), slots: 1, descending: false }
    }

    /// Starts a nest.
    pub fn over(&mut self, domain: &[usize]) -> &mut Self {
        let action = Action::Nest(Nest::default());
        self.nests.push(Instruction { domain: domain.to_vec(), operands: Vec::new(), action });
        self
    }

    fn last(&mut self) -> (&mut Vec<Operand>, &mut Nest) {
        let Instruction { operands, action: Action::Nest(nest), .. } = self.nests.last_mut().unwrap() else {
            unreachable!()
        };
        (operands, nest)
    }

    /// New elements for the domain of the last nest, `step` apart from slot to slot, with one slot to spare.
    pub fn buffer(&mut self, strides: &[isize], step: isize, bits: impl FnMut(usize) -> u64) -> Operand {
        let (low, high) = reach(&self.nests.last().unwrap().domain, strides);
        let offset = self.arena.len() as isize - low;
        self.arena.extend((0..(high - low + 1 + step * self.slots as isize) as usize).map(bits));
        let (dtype, strides) = (self.dtype, strides.to_vec());
        Operand { node: 0, dtype, written: false, space: Space::Local, offset, step, strides }
    }

    /// A buffer of whole numbers from −2 to 2, which add up the same in any order.
    pub fn small_numbers(&mut self, strides: &[isize], step: isize) -> Operand {
        let (dtype, seed) = (self.dtype, self.arena.len());
        self.buffer(strides, step, |at| dtype.bits(((at * at + seed + at / 3) % 5) as f64 - 2.0))
    }

    fn term(&mut self, term: Term) -> usize {
        let terms = &mut self.last().1.terms;
        terms.push(term);
        terms.len() - 1
    }

    fn operand(&mut self, operand: &Operand, written: bool) -> usize {
        let operands = self.last().0;
        operands.push(Operand { written, ..operand.clone() });
        operands.len() - 1
    }

    pub fn load(&mut self, from: &Operand) -> usize {
        let operand = self.operand(from, false);
        self.term(Term::Load(operand))
    }

    pub fn literal(&mut self, value: f64) -> usize {
        self.term(Term::Literal(self.dtype.bits(value)))
    }

    pub fn apply(&mut self, map: Elementwise, terms: &[usize]) -> usize {
        self.term(Term::Elementwise(map, std::array::from_fn(|at| terms[at.min(map.arity() - 1)])))
    }

    pub fn store(&mut self, to: &Operand, value: usize) {
        let operand = self.operand(to, true);
        self.last().1.stores.push(Store { operand, value, factor: None, fold: None, onto: false });
    }

    pub fn fold(&mut self, to: &Operand, fold: Reduction, value: usize, factor: Option<usize>, onto: bool) {
        let operand = self.operand(to, true);
        self.last().1.stores.push(Store { operand, value, factor, fold: Some(fold), onto });
    }

    pub fn run_in(&self, local: &mut [u8], target: Target) -> Result<()> {
        let (slots, descending, mut packing) = (self.slots, self.descending, Packing::default());
        let bounds = Bounds { local: local.len(), shared: 0, slots, descending };
        let sequence = Sequence::new(self.nests.clone(), &[], bounds, &mut packing, target, 1)?;
        assert_eq!(sequence.is_one_function(), target.is_compiled());
        let (packs, scratch) = (&packing.for_one_call(), &mut Scratch::default());
        let mut memory = Memory {
            local,
            shared: cast_slice::<u64, u8>(&[]),
            tables: Default::default(),
            packs,
            scratch,
            call_out: None,
            helpers: None,
        };
        sequence.run(&mut memory, if descending { slots - 1 } else { 0 }, slots, descending)
    }

    /// The arena afterwards. It has no room to spare, so that a memory checker sees any access past its end.
    pub fn run(&self, target: Target) -> Result<Vec<u64>> {
        if self.dtype == DType::F32 {
            let mut arena: Vec<u32> = self.arena.iter().map(|&bits| bits as u32).collect();
            self.run_in(cast_slice_mut(&mut arena), target)?;
            return Ok(arena.into_iter().map(u64::from).collect());
        }
        let mut arena = self.arena.clone();
        self.run_in(cast_slice_mut(&mut arena), target).map(|()| arena)
    }

    /// Every set must leave the whole arena as the interpreter does, as far as `is_same` tells floats apart.
    pub fn check_with(&self, name: &str, is_same: impl Fn(f64, f64) -> bool) {
        let float = |bits: u64| match self.dtype {
            DType::F32 => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(bits),
        };
        let agree = |a: u64, b: u64| {
            let (x, y) = (float(a), float(b));
            a == b || self.dtype != DType::I64 && (x.is_nan() && y.is_nan() || is_same(x, y))
        };
        let mut targets = Target::available();
        let expected = self.run(targets.next().unwrap());
        for target in targets {
            let (about, found) = (format!("{name}, {:?}, {target}", self.dtype), self.run(target));
            assert_eq!(found.as_ref().err(), expected.as_ref().err(), "{about}");
            for (at, (&a, &b)) in found.iter().flatten().zip(expected.iter().flatten()).enumerate() {
                assert!(
                    agree(a, b),
                    "{about}: element {at} is {} ({a:#x}), not {} ({b:#x})",
                    float(a),
                    float(b)
                );
            }
        }
    }

    /// Bit for bit, but for which NaN comes out.
    pub fn check(&self, name: &str) {
        self.check_with(name, |_, _| false);
    }

    /// The same, but for the sign of a zero.
    pub fn check_values(&self, name: &str) {
        self.check_with(name, |a, b| a == b);
    }
}
