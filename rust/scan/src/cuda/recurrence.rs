//! The loop's kernel, in which a thread or a block takes one row through all the steps.
//!
//! A row's values live in registers or in shared memory, and passes of their own copy them to and from the buffers.

use super::formula::type_name;
use super::pass::{Pass, Team, WARP};
use super::rows::Rows;
use super::writer::{Place, Writer};
use super::{BufferId, CarryBuffers, Kernel, Parts, Plan, Repeat, Selection, Unsupported};
use crate::analysis::fuse::{Staged, fuse};
use crate::analysis::hoist::Body;
use crate::analysis::instruction::{Action, Instruction, Nest, Operand, Store, Term};
use crate::analysis::stage::Stage;
use crate::ir::access::{Access, volume};
use crate::ir::{Carry, NodeId, Read, ancestors};

/// The main loop takes `count` steps. The buffers hold `span`, to the end of its last segment, from the one at their
/// address on in `direction`. The segments have `first` steps and then `every`, and from the one numbered
/// `first_snapshot` each leaves a snapshot.
const COUNTS: [&str; 6] = ["count", "span", "direction", "first", "every", "first_snapshot"];
/// The steps between asking for a slice and needing it.
const AHEAD: usize = 8;
/// Small blocks spread rows that have a thread each over more multiprocessors.
const ROWS_IN_A_BLOCK: usize = 64;

/// The work of the kernel, in the order of its text.
#[derive(Default)]
struct Sections {
    start: Vec<Instruction>,
    snapshot: Vec<Instruction>,
    seed: Vec<Instruction>,
    replay: Vec<Instruction>,
    main: Vec<Instruction>,
    end: Vec<Instruction>,
}

struct Builder<'a> {
    plan: &'a mut Plan,
    body: &'a Body,
    rows: &'a Rows,
    buffers: &'a [BufferId],
    /// For each node of the row, and then for each port.
    places: Vec<Place>,
}

/// How a row lies in a buffer.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// As in the whole value.
    Whole,
    /// Each row has a copy of its own.
    ByRow,
    /// Likewise, with the copies of an element side by side.
    Interleaved,
}

fn copy_nest(from: Term) -> Action {
    let store = Store { operand: 0, value: 0, factor: None, fold: None, onto: false };
    Action::Nest(Nest { terms: vec![from], stores: vec![store] })
}

impl Builder<'_> {
    fn local(&self, node: NodeId, written: bool) -> Operand {
        let access = Access { offset: 0, strides: vec![1] };
        Operand::new(&Read { node, access }, self.rows.nodes[node].dtype, written)
    }

    fn fill(&self, node: NodeId) -> Instruction {
        let (domain, operands) = (vec![self.rows.nodes[node].len()], vec![self.local(node, true)]);
        Instruction { domain, operands, action: copy_nest(Term::Literal(0)) }
    }

    fn advance(&self, carry: &Carry) -> Instruction {
        let operands = vec![self.local(carry.node, true), self.local(carry.next, false)];
        Instruction {
            domain: vec![self.rows.nodes[carry.node].len()],
            operands,
            action: copy_nest(Term::Load(1)),
        }
    }

    /// Copies a row of `node` to or from the `index`-th value in `buffer`.
    fn transfer(
        &mut self,
        node: NodeId,
        buffer: BufferId,
        index: &str,
        layout: Layout,
        outward: bool,
    ) -> Instruction {
        let (count, len, stride) =
            (self.rows.split.count, self.rows.nodes[node].len(), self.rows.split.strides[node]);
        // The row comes in stretches, which are `apart` in the buffer.
        let (stretch, apart, row_stride) = match (layout, stride) {
            (Layout::Whole, Some(stride)) => (stride, stride * count, stride),
            (Layout::Whole, None) => (len, 0, 0),
            (Layout::Interleaved, _) => (1, count, 1),
            (Layout::ByRow, _) => (len, 0, len),
        };
        let start = Some(format!("{index} * {}ll", self.plan.buffers[buffer].len));
        self.places.push(Place::Global { buffer, start, row_stride: row_stride as isize, ahead: None });
        let own = Operand { strides: vec![stretch as isize, 1], ..self.local(node, !outward) };
        let other = Operand {
            node: self.places.len() - 1,
            written: outward,
            strides: vec![apart as isize, 1],
            ..own.clone()
        };
        let operands = if outward { vec![other, own] } else { vec![own, other] };
        Instruction {
            domain: vec![len / stretch.max(1), stretch],
            operands,
            action: copy_nest(Term::Load(1)),
        }
    }

    fn load(&mut self, node: NodeId, buffer: BufferId, index: &str) -> Instruction {
        self.transfer(node, buffer, index, Layout::Whole, false)
    }

    fn store(&mut self, node: NodeId, buffer: BufferId, index: &str) -> Instruction {
        self.transfer(node, buffer, index, Layout::Whole, true)
    }

    /// Loads the slices that `wanted` needs, and computes it.
    fn compute(&mut self, wanted: &[NodeId]) -> Vec<Instruction> {
        let rows = self.rows;
        let is_needed = ancestors(&rows.nodes, wanted.iter().copied());
        let mut instructions = Vec::new();
        for &id in self.body.slices.iter().flatten().filter(|&&id| is_needed[id]) {
            instructions.push(self.load(id, self.buffers[id], "time"));
            if let Some(Place::Global { ahead, .. }) = self.places.last_mut() {
                *ahead = Some(format!("ahead * {}", self.body.nodes[id].len()));
            }
        }
        let Selection { nodes, .. } = Selection::new(&rows.nodes, |id| is_needed[id], &[]);
        let kept: Vec<bool> = (0..nodes.len()).map(|id| wanted.contains(&id)).collect();
        let (stages, totals) = (vec![Stage::Main; nodes.len()], &self.body.totals);
        let fused = fuse(&Staged {
            nodes: &nodes,
            stages: &stages,
            kept: &kept,
            totals,
            prefers_product: |_, _, _| false,
        });
        instructions.extend(fused.into_iter().map(|(_, instruction)| instruction));
        instructions
    }

    fn sections(&mut self) -> Sections {
        let (body, count, mut sections) = (self.body, self.rows.split.count, Sections::default());
        for carry in &body.carries {
            let (id, node) = (carry.node, &body.nodes[carry.node]);
            let start = self.plan.add_like(node, Repeat::Once);
            let [end, snapshots] =
                [(); 2].map(|()| (!carry.replayed).then(|| self.plan.add_like(node, Repeat::Once)));
            self.plan.carries.push(CarryBuffers { start, end, snapshots });
            if let (Some(end), Some(snapshots)) = (end, snapshots) {
                sections.start.push(self.load(id, start, "0"));
                sections.snapshot.push(self.store(id, snapshots, "segment"));
                sections.end.push(self.store(id, end, "0"));
            } else {
                let history =
                    self.plan.add(node.dtype, self.rows.nodes[id].len() * count, Repeat::EachReplayed);
                let layout = if self.rows.by_threads { Layout::Interleaved } else { Layout::ByRow };
                sections.seed.push(self.load(id, start, "-segment"));
                sections.replay.push(self.transfer(id, history, "(step - start)", layout, true));
                sections.main.push(self.transfer(id, history, "(step - start)", layout, false));
            }
        }
        for &id in &body.totals {
            let is_partial = self.rows.split.is_partial(id);
            let len = body.nodes[id].len() * if is_partial { count } else { 1 };
            let parts = self.plan.add(body.nodes[id].dtype, len, Repeat::Once);
            self.plan.parts.push(Parts { parts, total: self.buffers[id] });
            sections.start.push(self.fill(id));
            let layout = if is_partial { Layout::ByRow } else { Layout::Whole };
            sections.end.push(self.transfer(id, parts, "0", layout, true));
        }

        let (replayed, main): (Vec<&Carry>, Vec<&Carry>) =
            body.carries.iter().partition(|carry| carry.replayed);
        let nexts = |carries: &[&Carry]| -> Vec<NodeId> { carries.iter().map(|carry| carry.next).collect() };
        sections.replay.extend(self.compute(&nexts(&replayed)));
        sections.replay.extend(replayed.iter().map(|carry| self.advance(carry)));
        sections.main.extend(self.compute(&[&nexts(&main)[..], &body.stacks, &body.totals].concat()));
        for &id in &body.stacks {
            sections.main.push(self.store(id, self.buffers[id], "time"));
        }
        sections.main.extend(main.iter().map(|carry| self.advance(carry)));
        sections
    }
}

impl Sections {
    fn all(&self) -> impl Iterator<Item = &Instruction> {
        [&self.start, &self.snapshot, &self.seed, &self.replay, &self.main, &self.end].into_iter().flatten()
    }
}

/// Declares the row's values, and returns the shared memory that they take. What does not fit goes to a buffer.
fn declare(
    writer: &mut Writer,
    plan: &mut Plan,
    rows: &Rows,
    sections: &Sections,
    most_bytes: usize,
) -> usize {
    let mut used: Vec<NodeId> =
        sections.all().flat_map(|each| &each.operands).map(|operand| operand.node).collect();
    used.retain(|&id| matches!(writer.places[id], Place::Local(_)));
    used.sort_by_key(|&id| (rows.nodes[id].bytes(), id));
    used.dedup();
    let mut taken = 0;
    for id in used {
        let (node, name) = (&rows.nodes[id], type_name(rows.nodes[id].dtype));
        if writer.team == Team::Thread {
            writer.line(format!("{name} n{id}[{}];", node.len().max(1)));
        } else if taken + node.bytes().next_multiple_of(8) <= most_bytes {
            writer.line(format!("{name}* const n{id} = ({name}*)(shared_memory() + {taken});"));
            taken += node.bytes().next_multiple_of(8);
        } else {
            let buffer = plan.add(node.dtype, node.len() * rows.split.count, Repeat::Once);
            let buffer = writer.name_buffer(buffer, node.dtype, true);
            writer.line(format!("{name}* const n{id} = {buffer} + row * {};", node.len()));
        }
    }
    taken
}

fn write_section(
    writer: &mut Writer,
    head: &[&str],
    instructions: &[Instruction],
) -> Result<(), Unsupported> {
    let mut passes = Vec::new();
    for instruction in instructions.iter().filter(|each| volume(&each.domain) > 0) {
        passes.extend(Pass::all(instruction, writer.team)?);
    }
    if passes.is_empty() {
        return Ok(());
    }
    head.iter().for_each(|line| writer.line(line));
    writer.passes(&passes, head.iter().any(|line| line.starts_with("for")));
    writer.line("}");
    writer.barrier();
    Ok(())
}

/// `buffers` has one for each node of `body`.
pub fn render(
    plan: &mut Plan,
    body: &Body,
    buffers: &[BufferId],
    shared_bytes: usize,
) -> Result<Kernel, Unsupported> {
    let rows = Rows::new(body);
    let own = body.nodes.iter().enumerate().map(|(id, node)| match (node.literal, node.outer) {
        (Some(bits), _) => Place::Literal(bits),
        (None, Some(_)) => Place::global(buffers[id], 0),
        (None, None) => Place::Local(format!("n{id}")),
    });
    let shares = rows.shares.iter().map(|&(id, stride)| Place::global(buffers[id], stride));
    let mut builder = Builder { plan, body, rows: &rows, buffers, places: own.chain(shares).collect() };
    let sections = builder.sections();

    let team = rows.team(sections.all().map(|each| volume(&each.domain)).max().unwrap_or(1));
    let (mut writer, count) = (Writer::new(team, builder.places), rows.split.count);
    let (block, threads) = if let Team::Block(block) = team {
        writer.line("const i64 row = blockIdx.x;");
        (block, block * count)
    } else {
        writer.line("const i64 row = (i64)blockIdx.x * blockDim.x + threadIdx.x;");
        writer.line(format!("if (row >= {count}) return;"));
        (count.min(ROWS_IN_A_BLOCK).next_multiple_of(WARP), count)
    };
    let shared_bytes = declare(&mut writer, plan, &rows, &sections, shared_bytes);

    let times = |ahead: String| format!("const i64 time = step * direction, ahead = {ahead} * direction;");
    let (back, on) =
        (format!("(step < {AHEAD} ? 0 : -{AHEAD})"), format!("(step + {AHEAD} < span ? {AHEAD} : 0)"));
    let replay = ["#pragma unroll 1", "for (i64 step = end - 1; step >= start; --step) {", &times(back)];
    let main =
        ["#pragma unroll 1", "for (i64 step = start; step < end && step < count; ++step) {", &times(on)];
    write_section(&mut writer, &["{"], &sections.start)?;
    writer.line("for (i64 segment = 0, start = 0, end = first; start < count; ++segment, start = end, end += every) {");
    writer.line("end = end < span ? end : span;");
    write_section(&mut writer, &["if (segment >= first_snapshot) {"], &sections.snapshot)?;
    write_section(&mut writer, &["{"], &sections.seed)?;
    write_section(&mut writer, &replay, &sections.replay)?;
    write_section(&mut writer, &main, &sections.main)?;
    writer.line("}");
    write_section(&mut writer, &["{"], &sections.end)?;
    Ok(Kernel { threads, shared_bytes, ..writer.finish(plan, &COUNTS, block)? })
}
