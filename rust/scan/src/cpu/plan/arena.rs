//! Gives every stored value a place in one arena.
//!
//! A value that lives within one stage shares its memory with others. One that crosses stages, or belongs to a
//! batched stage, is *stepped*: it has a slot for each step of a chunk.

use blocksparse_simd::CACHE_LINE;

use crate::analysis::stage::Stage;
use crate::cpu::kernel::{Action, Instruction, Space};
use crate::ir::{Carry, Node, NodeId};

/// In elements: slot `t` of a node starts at `offset + t · step`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub offset: isize,
    pub step: isize,
}

/// Why a node must be stored, apart from the instructions that use it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Temporary,
    /// One value for the whole run.
    Lasting,
    /// Copied in or out for each chunk.
    Streamed,
}

#[derive(Clone, Copy)]
struct Need {
    stepped: bool,
    /// The first and last instruction that use it, unless it must last.
    lifetime: Option<(usize, usize)>,
}

pub struct Needs<'a> {
    nodes: &'a [Node],
    carries: &'a [Carry],
    needs: Vec<Option<Need>>,
}

/// Whether no element of the old value is read after the new one has been written over it.
fn updates_in_place(carry: &Carry, instructions: &[(Stage, Instruction)]) -> bool {
    let mut rest = instructions.iter().map(|(_, instruction)| instruction);
    let Some(writer) = rest.find(|instruction| instruction.uses(carry.next).next().is_some()) else {
        return true;
    };
    let is_folded = |nest: &crate::cpu::kernel::Nest| {
        nest.stores
            .iter()
            .any(|store| store.fold.is_some() && writer.operands[store.operand].node == carry.next)
    };
    let is_pointwise = matches!(&writer.action, Action::Nest(nest) if !is_folded(nest));
    let reads_its_own_place = writer.uses(carry.node).all(|old| {
        is_pointwise
            && writer.uses(carry.next).all(|new| (old.offset, &old.strides) == (new.offset, &new.strides))
    });
    reads_its_own_place && rest.all(|later| later.uses(carry.node).next().is_none())
}

impl<'a> Needs<'a> {
    pub fn new(
        nodes: &'a [Node],
        roles: &[Role],
        carries: &'a [Carry],
        instructions: &[(Stage, Instruction)],
    ) -> Self {
        let mut lifetimes: Vec<Option<(usize, usize)>> = vec![None; nodes.len()];
        for (index, (_, instruction)) in instructions.iter().enumerate() {
            for operand in instruction.operands.iter().filter(|operand| nodes[operand.node].outer.is_none()) {
                lifetimes[operand.node].get_or_insert((index, index)).1 = index;
            }
        }
        let stages =
            |id: NodeId| lifetimes[id].map(|(first, last)| (instructions[first].0, instructions[last].0));
        let need = |id: NodeId| match roles[id] {
            Role::Lasting => Some(Need { stepped: false, lifetime: None }),
            Role::Streamed => Some(Need { stepped: true, lifetime: None }),
            Role::Temporary => stages(id).map(|(first, last)| Need {
                stepped: first.is_batched() || first != last,
                lifetime: lifetimes[id].filter(|_| first == last),
            }),
        };
        let mut needs: Vec<Option<Need>> = (0..nodes.len()).map(need).collect();
        for carry in carries {
            let own = if carry.replayed { Stage::Replay } else { Stage::Main };
            let leaves_loop =
                |id: NodeId| roles[id] == Role::Streamed || stages(id).is_some_and(|used| used != (own, own));
            let stepped =
                leaves_loop(carry.node) || leaves_loop(carry.next) || !updates_in_place(carry, instructions);
            (needs[carry.node], needs[carry.next]) = (Some(Need { stepped, lifetime: None }), None);
        }
        Self { nodes, carries, needs }
    }

    /// What each further step of a chunk adds to the arena, at most.
    pub fn bytes_per_step(&self) -> usize {
        self.place(2).1 - self.place(1).1.min(self.place(2).1)
    }

    /// The place of each node when a chunk has `capacity` steps, and the size of the arena in bytes.
    pub fn place(&self, capacity: usize) -> (Vec<Place>, usize) {
        let mut order: Vec<(NodeId, Need)> =
            self.needs.iter().enumerate().filter_map(|(id, need)| Some((id, (*need)?))).collect();
        order.sort_by_key(|(_, need)| need.lifetime);
        let carried: std::collections::HashSet<NodeId> =
            self.carries.iter().map(|carry| carry.node).collect();
        let mut places = vec![Place::default(); self.nodes.len()];
        // The temporaries that are alive, by address: start, end and last use.
        let mut alive: Vec<(usize, usize, usize)> = Vec::new();
        let (mut lasting_end, mut end) = (0usize, 0);
        for (id, need) in order {
            let node = &self.nodes[id];
            let is_carry = carried.contains(&id);
            let slots = if need.stepped { capacity + usize::from(is_carry) } else { 1 };
            // The spare line keeps buffers whose size is a power of two from falling on the same cache sets.
            let lines = node.bytes().saturating_mul(slots).div_ceil(CACHE_LINE);
            let size = (lines + usize::from(lines.is_multiple_of(32))).saturating_mul(CACHE_LINE);
            let mut start = lasting_end;
            if let Some((first, last)) = need.lifetime {
                alive.retain(|&(_, _, last_use)| last_use >= first);
                let mut position = 0;
                while alive.get(position).is_some_and(|&(next, ..)| next - start < size) {
                    start = alive[position].1;
                    position += 1;
                }
                alive.insert(position, (start, start.saturating_add(size), last));
            } else {
                lasting_end = start.saturating_add(size);
            }
            end = end.max(start.saturating_add(size));
            let step = if need.stepped { node.len() as isize } else { 0 };
            places[id] = Place { offset: (start / node.dtype.bytes()) as isize, step };
        }
        // A stepped carry has one slot more than there are steps: each step reads one and writes its neighbour.
        for carry in self.carries {
            let first = places[carry.node];
            let second = Place { offset: first.offset + first.step, ..first };
            (places[carry.node], places[carry.next]) =
                if carry.replayed { (second, first) } else { (first, second) };
        }
        (places, end)
    }
}

/// Makes the addresses of `instruction` absolute. `outer` says where a node is that stands for one outside the loop.
pub fn locate(instruction: &mut Instruction, places: &[Place], outer: &[Option<(Space, Place)>]) {
    for operand in &mut instruction.operands {
        let (space, place) = outer[operand.node].unwrap_or((Space::Local, places[operand.node]));
        (operand.space, operand.offset, operand.step) = (space, operand.offset + place.offset, place.step);
    }
}
