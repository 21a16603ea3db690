use std::panic::resume_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::Stop;

/// A pool of threads.
pub trait Executor: Sync {
    /// How many tasks can run at once; at least 1.
    fn threads(&self) -> usize;

    /// Calls `task` once with each of `0..tasks`, and returns when all have finished. Tasks are started in order
    /// as threads come free, so put the heaviest first. They may all run on one thread, so none may wait for a
    /// later one. A task's panic is resumed in the caller.
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync));

    /// Whether the caller wants the work given up. Any thread may ask, every few microseconds at most.
    fn is_interrupted(&self) -> bool {
        false
    }

    fn stop_if_interrupted(&self) {
        if self.is_interrupted() {
            Stop::Interrupted.raise();
        }
    }
}

/// Up to this many threads, started for each call. `ScopedThreads(1)` runs everything in the caller.
#[derive(Clone, Copy, Debug)]
pub struct ScopedThreads(pub usize);

impl Executor for ScopedThreads {
    fn threads(&self) -> usize {
        self.0.max(1)
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let threads = self.threads().min(tasks);
        if threads <= 1 {
            return (0..tasks).for_each(task);
        }
        let next = AtomicUsize::new(0);
        let work = || {
            let drawn = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            drawn.take_while(|&index| index < tasks).for_each(task);
        };
        thread::scope(|scope| {
            // A thread that cannot be started leaves its share to the others.
            let helpers: Vec<_> =
                (1..threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
            work();
            for helper in helpers {
                helper.join().unwrap_or_else(|panic| resume_unwind(panic));
            }
        });
    }
}

/// Hands `items` out in order to the executor's threads, each of which has its own `state()`.
///
/// An item may hold `&mut` slices, which is how threads share an output without `unsafe`.
pub fn for_each<I, State>(
    executor: &dyn Executor,
    items: I,
    state: impl Fn() -> State + Sync,
    work: impl Fn(&mut State, I::Item) + Sync,
) where
    I: Iterator + Send,
{
    let workers = executor.threads().min(items.size_hint().1.unwrap_or(usize::MAX));
    let items = Mutex::new(items);
    let draw = || items.lock().ok()?.next();
    executor.run(workers, &|_| {
        let mut own = None;
        while let Some(item) = draw() {
            work(own.get_or_insert_with(&state), item);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_visited_once() {
        for threads in [0, 1, 3, 50] {
            let mut counts = [0; 20];
            for_each(&ScopedThreads(threads), counts.iter_mut(), || (), |(), count| *count += 1);
            assert_eq!(counts, [1; 20]);
        }
    }

    #[test]
    #[should_panic(expected = "task 7")]
    fn a_panic_reaches_the_caller() {
        ScopedThreads(3).run(20, &|index| assert!(index != 7, "task 7"));
    }
}
