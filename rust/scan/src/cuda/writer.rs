//! Writes the text of one kernel: its passes, and the barriers between them.

use std::collections::BTreeMap;

use super::formula::{formula, literal, type_name};
use super::pass::{Pass, Steps, Team, WARP, Work, live_terms, volume};
use super::{BufferId, Kernel, MOST_ARGUMENTS, Plan, Unsupported};
use crate::analysis::instruction::{Nest, Operand, Store, Term};
use crate::ir::access::Axis;
use crate::ir::{DType, Elementwise, NodeId, Op, Reduction};

/// A thread that folds more float32 numbers than this does so in float64.
const MOST_NARROW_FOLD: usize = 256;

/// Where the elements of a node are.
#[derive(Clone, Debug)]
pub enum Place {
    Literal(u64),
    /// A variable that the threads of a team share.
    Local(String),
    /// From the offset `start` in a buffer, moved by `row_stride` for each row. Reads may ask for a later value too.
    Global {
        buffer: BufferId,
        start: Option<String>,
        row_stride: isize,
        ahead: Option<String>,
    },
}

impl Place {
    pub fn global(buffer: BufferId, row_stride: isize) -> Self {
        Self::Global { buffer, start: None, row_stride, ahead: None }
    }
}

/// One use of a local node since the last barrier.
#[derive(Clone, Copy)]
struct Touch {
    node: NodeId,
    written: bool,
    owner: Option<isize>,
}

pub struct Writer {
    pub team: Team,
    pub places: Vec<Place>,
    text: String,
    depth: usize,
    /// The buffers that the text names, and whether it writes them.
    buffers: BTreeMap<BufferId, (DType, bool)>,
    may_fault: bool,
    touches: Vec<Touch>,
}

impl Writer {
    pub fn new(team: Team, places: Vec<Place>) -> Self {
        let (text, buffers, touches) = Default::default();
        Self { team, places, text, depth: 1, buffers, may_fault: false, touches }
    }

    pub fn line(&mut self, line: impl AsRef<str>) {
        let line = line.as_ref();
        self.depth -= usize::from(line == "}");
        self.text.extend(["  ".repeat(self.depth).as_str(), line, "\n"]);
        self.depth += usize::from(line.ends_with('{'));
    }

    pub fn name_buffer(&mut self, buffer: BufferId, dtype: DType, written: bool) -> String {
        self.buffers.entry(buffer).or_insert((dtype, false)).1 |= written;
        format!("b{buffer}")
    }

    /// Adds the kernel to the plan's source. The caller fills in its sizes.
    pub fn finish(self, plan: &mut Plan, counts: &[&str], block: usize) -> Result<Kernel, Unsupported> {
        if self.buffers.len() > MOST_ARGUMENTS {
            return Err(Unsupported(format!("the CUDA kernel takes at most {MOST_ARGUMENTS} tensors")));
        }
        let pointers = self.buffers.iter().map(|(buffer, &(dtype, written))| {
            // A compiler may move a restricted access across a barrier, so what is written is not restricted.
            let (constant, restricted) = if written { ("", "") } else { ("const ", " __restrict__") };
            format!("{constant}{}*{restricted} b{buffer}", type_name(dtype))
        });
        let counts = counts.iter().map(|count| format!("i64 {count}"));
        let parameters: Vec<String> = pointers.chain(["int* fault".to_owned()]).chain(counts).collect();
        let name = format!("scan_{}", plan.source.matches("__global__").count());
        let head = format!("extern \"C\" __global__ void __launch_bounds__({block}, 1) {name}");
        plan.source += &format!("\n{head}({}) {{\n{}}}\n", parameters.join(", "), self.text);
        plan.may_fault |= self.may_fault;
        let buffers = self.buffers.into_keys().collect();
        Ok(Kernel { name, buffers, threads: 0, threads_per_step: 0, block, shared_bytes: 0 })
    }

    /// Waits for the block, unless nothing has happened since it last did.
    pub fn barrier(&mut self) {
        if !std::mem::take(&mut self.touches).is_empty() {
            self.line("__syncthreads();");
        }
    }

    fn touches_of(&self, pass: &Pass) -> Vec<Touch> {
        let Team::Block(threads) = self.team else { return Vec::new() };
        let touch = |at: usize| {
            let operand = &pass.operands[at];
            (pass.is_used[at] && matches!(self.places[operand.node], Place::Local(_))).then(|| Touch {
                node: operand.node,
                written: operand.written,
                owner: pass.owner(at, threads),
            })
        };
        (0..pass.operands.len()).filter_map(touch).collect()
    }

    /// Whether another thread may have touched, since the last barrier, what these touch.
    fn clashes(&self, touches: &[Touch]) -> bool {
        let clash = |a: &Touch, b: &Touch| {
            a.node == b.node && (a.written || b.written) && (a.owner.is_none() || a.owner != b.owner)
        };
        touches.iter().any(|new| self.touches.iter().any(|old| clash(old, new)))
    }

    /// Writes passes that may be the body of a loop. A barrier must come before and after that loop.
    pub fn passes(&mut self, passes: &[Pass], are_repeated: bool) {
        let (mut leading, mut has_waited) = (Vec::new(), false);
        for pass in passes {
            let touches = self.touches_of(pass);
            if self.clashes(&touches) {
                self.barrier();
                has_waited = true;
            }
            leading.extend(touches.iter().filter(|_| !has_waited));
            self.touches.extend(touches);
            self.pass(pass);
        }
        if are_repeated && self.clashes(&leading) {
            self.barrier();
        }
    }

    fn integer(&self) -> &'static str {
        if self.team == Team::Grid { "i64" } else { "int" }
    }

    /// The element of an operand at the point that the loop variables name, moved by `extra` elements.
    fn element(&mut self, pass: &Pass, at: usize, extra: &str) -> String {
        let operand = &pass.operands[at];
        let named = |letter: char, axes: &[Axis]| -> Vec<(String, isize)> {
            axes.iter()
                .enumerate()
                .map(|(axis, each)| (format!("{letter}{axis}"), each.strides[at]))
                .collect()
        };
        let moves =
            [named('i', &pass.parallel), named('j', &pass.serial), vec![("step".to_owned(), operand.step)]];
        let moves = moves.into_iter().flatten().filter(|&(_, stride)| stride != 0);
        let index = moves
            .fold(operand.offset.to_string(), |sum, (name, stride)| format!("{sum} + {name} * {stride}"));
        match self.places[operand.node].clone() {
            Place::Literal(bits) => literal(operand.dtype, bits),
            Place::Local(name) => format!("{name}[{index}{extra}]"),
            Place::Global { buffer, start, row_stride, ahead } => {
                let name = self.name_buffer(buffer, operand.dtype, operand.written);
                let row = (row_stride != 0).then(|| format!("row * {row_stride}"));
                let address = start.into_iter().chain(row).fold(name, |sum, part| format!("{sum} + {part}"));
                let element = format!("({address})[{index}{extra}]");
                if let Some(ahead) = ahead {
                    self.line(format!("prefetch(&{element} + {ahead});"));
                }
                element
            }
        }
    }

    /// Takes the flat index `flat` apart into a variable for each axis, and the step if it holds that too.
    fn unflatten(&mut self, flat: &str, letter: char, axes: &[Axis], with_steps: bool) {
        let integer = self.integer();
        if with_steps {
            self.line(format!("const i64 step = {flat} / {};", volume(axes)));
        }
        for (at, axis) in axes.iter().enumerate() {
            let wrap = if at > 0 || with_steps { format!(" % {}u", axis.extent) } else { String::new() };
            self.line(format!("const {integer} {letter}{at} = {flat} / {}u{wrap};", volume(&axes[at + 1..])));
        }
    }

    fn count(axes: &[Axis], with_steps: bool) -> String {
        format!("{}{}", if with_steps { "steps * " } else { "" }, volume(axes))
    }

    fn open_loop(&mut self, name: &str, start: &str, end: &str, stride: &str, unroll: usize) {
        // A lone thread keeps its values in registers only if every index is a constant.
        self.line(if self.team == Team::Thread {
            "#pragma unroll".to_owned()
        } else {
            format!("#pragma unroll {unroll}")
        });
        self.line(format!(
            "for ({} {name} = {start}; {name} < {end}; {name} += {stride}) {{",
            self.integer()
        ));
    }

    fn pass(&mut self, pass: &Pass) {
        let (first, team) = match self.team {
            Team::Thread => ("0", "1".to_owned()),
            Team::Block(threads) => ("threadIdx.x", threads.to_string()),
            Team::Grid => {
                ("(i64)blockIdx.x * blockDim.x + threadIdx.x", "(i64)gridDim.x * blockDim.x".to_owned())
            }
        };
        let (with_steps, lanes) = (pass.steps == Steps::Parallel, pass.lanes);
        let points = Self::count(&pass.parallel, with_steps);
        // A value without rows is the same in all of them, and the first row alone stores it.
        let is_repeated = |operand: &Operand| {
            operand.written && matches!(self.places[operand.node], Place::Global { row_stride: 0, .. })
        };
        if self.team != Team::Grid && pass.operands.iter().any(is_repeated) {
            self.line("if (row == 0)");
        }
        if lanes == 1 {
            // Unrolling lets a thread wait for several loads at once. A walk is unrolled instead.
            self.open_loop("p", first, &points, &team, if pass.serial.is_empty() { 4 } else { 1 });
        } else {
            // Whole warps enter, since all of a warp must take part in a shuffle.
            self.open_loop(
                "slot",
                first,
                &format!("({points} * {lanes} + {WARP} - 1) / {WARP} * {WARP}"),
                &team,
                1,
            );
            let (integer, across) = (self.integer(), WARP / lanes);
            self.line(match pass.lanes_are_adjacent {
                true => format!("const {integer} p = slot / {lanes}, lane = slot % {lanes};"),
                false => format!(
                    "const {integer} p = slot / {WARP} * {across} + slot % {across}, lane = slot % {WARP} / {across};"
                ),
            });
        }
        self.unflatten("p", 'i', &pass.parallel, with_steps);
        match &pass.work {
            Work::Nest { nest, in_registers: true }
                if !pass.serial.is_empty() || pass.steps == Steps::Serial =>
            {
                self.fold_in_registers(pass, nest, &points);
            }
            Work::Nest { nest, .. } => self.walk(pass, |writer| writer.store_each_point(pass, nest)),
            Work::Alone(op, core) => self.walk(pass, |writer| writer.alone(pass, *op, core.as_ref())),
        }
        self.line("}");
    }

    fn walk(&mut self, pass: &Pass, body: impl FnOnce(&mut Self)) {
        let with_steps = pass.steps == Steps::Serial;
        if pass.serial.is_empty() && !with_steps {
            return body(self);
        }
        let start = if pass.lanes == 1 { "0" } else { "lane" };
        self.open_loop("q", start, &Self::count(&pass.serial, with_steps), &pass.lanes.to_string(), 4);
        self.unflatten("q", 'j', &pass.serial, with_steps);
        body(self);
        self.line("}");
    }

    fn terms(&mut self, pass: &Pass, nest: &Nest) -> DType {
        let dtype = pass.operands[nest.stores[0].operand].dtype;
        for ((index, term), _) in
            nest.terms.iter().enumerate().zip(live_terms(nest)).filter(|&(_, is_live)| is_live)
        {
            let value = match *term {
                Term::Load(operand) => self.element(pass, operand, ""),
                Term::Literal(bits) => literal(dtype, bits),
                Term::Elementwise(function, arguments) => {
                    self.may_fault |= Op::Elementwise(function).may_fault(dtype);
                    let [a, b, c] = arguments.map(|argument| format!("t{argument}"));
                    formula(function, dtype, [&a, &b, &c])
                }
            };
            self.line(format!("const {} t{index} = {value};", type_name(dtype)));
        }
        dtype
    }

    /// `total` with the value of `store` folded in.
    fn folded(store: &Store, fold: Reduction, dtype: DType, total: &str) -> String {
        let value = format!("t{}", store.value);
        match (store.factor.map(|factor| format!("t{factor}")), dtype) {
            (None, _) => formula(fold.map(), dtype, [total, &value, ""]),
            (Some(factor), DType::I64) => format!("(i64)((u64){total} + (u64){value} * (u64){factor})"),
            (Some(factor), DType::F32) => format!("fmaf({value}, {factor}, {total})"),
            (Some(factor), DType::F64) => format!("fma((double){value}, (double){factor}, {total})"),
        }
    }

    fn store_each_point(&mut self, pass: &Pass, nest: &Nest) {
        let dtype = self.terms(pass, nest);
        let has_total = matches!(pass.work, Work::Nest { in_registers: false, .. });
        for store in &nest.stores {
            let target = self.element(pass, store.operand, "");
            let value = match (store.fold.filter(|_| store.onto || has_total), store.factor) {
                (Some(fold), _) => Self::folded(store, fold, dtype, &target),
                (None, Some(factor)) => formula(
                    Elementwise::Mul,
                    dtype,
                    [&format!("t{}", store.value), &format!("t{factor}"), ""],
                ),
                (None, None) => format!("t{}", store.value),
            };
            self.line(format!("{target} = {value};"));
        }
    }

    fn fold_in_registers(&mut self, pass: &Pass, nest: &Nest, points: &str) {
        let dtype = pass.operands[nest.stores[0].operand].dtype;
        let is_long = pass.steps == Steps::Serial || volume(&pass.serial) / pass.lanes > MOST_NARROW_FOLD;
        let wide = if is_long && dtype == DType::F32 { DType::F64 } else { dtype };
        let total = |(index, store): (usize, &Store)| {
            (format!("s{index}"), *store, store.fold.unwrap_or(Reduction::Sum))
        };
        let totals: Vec<_> = nest.stores.iter().enumerate().map(total).collect();
        for (name, _, fold) in &totals {
            self.line(format!("{} {name} = {};", type_name(wide), literal(wide, fold.identity(wide))));
        }
        self.line(format!("if (p < {points}) {{"));
        self.walk(pass, |writer| {
            writer.terms(pass, nest);
            for (name, store, fold) in &totals {
                writer.line(format!("{name} = {};", Self::folded(store, *fold, wide, name)));
            }
        });
        self.line("}");
        for (name, _, fold) in &totals {
            for round in 0..pass.lanes.ilog2() {
                let distance = if pass.lanes_are_adjacent { 1 } else { WARP / pass.lanes } << round;
                let other = format!("{name}_{round}");
                self.line(format!(
                    "const {} {other} = __shfl_xor_sync(~0u, {name}, {distance});",
                    type_name(wide)
                ));
                self.line(format!("{name} = {};", formula(fold.map(), wide, [name, &other, ""])));
            }
        }
        self.line(format!("if (p < {points}{}) {{", if pass.lanes > 1 { " && lane == 0" } else { "" }));
        for (name, store, fold) in &totals {
            let target = self.element(pass, store.operand, "");
            let value =
                if store.onto { formula(fold.map(), wide, [name, &target, ""]) } else { name.clone() };
            self.line(format!("{target} = ({})({value});", type_name(dtype)));
        }
        self.line("}");
    }

    fn alone(&mut self, pass: &Pass, op: Op, core: Option<&Axis>) {
        let dtype = pass.operands[0].dtype;
        let Some(core) = core else {
            let [target, source] = [0, 1].map(|operand| self.element(pass, operand, ""));
            return self.line(format!("{target} = ({}){source};", type_name(dtype)));
        };
        let mut along_core =
            |operand: usize| self.element(pass, operand, &format!(" + k * {}", core.strides[operand]));
        let (target, source) = (along_core(0), along_core(1));
        if let Op::Running { fold, wide } = op {
            let wide = if wide && dtype == DType::F32 { DType::F64 } else { dtype };
            self.line(format!("{} s = {};", type_name(wide), literal(wide, fold.identity(wide))));
            self.open_loop("k", "0", &core.extent.to_string(), "1", 4);
            self.line(format!("s = {};", formula(fold.map(), wide, ["s", &source, ""])));
            self.line(format!("{target} = ({})s;", type_name(dtype)));
            return self.line("}");
        }
        let index = self.element(pass, 2, "");
        self.may_fault = true;
        self.line(format!("const {} k = checked({index}, {}, fault);", self.integer(), core.extent));
        let adds = op == Op::Scatter { onto: true };
        let value = if adds { formula(Elementwise::Add, dtype, [&target, &source, ""]) } else { source };
        self.line(format!("{target} = {value};"));
    }
}
